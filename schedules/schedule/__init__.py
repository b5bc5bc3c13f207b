"""Schedules and their stages, which only record directives."""
