"""Follows what a traced function reads and writes outside its arguments, so that no compilation outlives it."""
