"""Plans a compiled graph for a call's sizes, and runs it."""
