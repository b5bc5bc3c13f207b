"""Proves that a graph may be run on parts of a batch."""
