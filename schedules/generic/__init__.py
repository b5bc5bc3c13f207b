"""Schedules that are written once, for every target, and go by a definition's structure."""
