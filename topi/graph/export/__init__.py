"""Writes a compiled graph as a file, or as C."""
