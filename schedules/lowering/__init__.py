"""From a schedule to loops, and the passes over those loops."""
