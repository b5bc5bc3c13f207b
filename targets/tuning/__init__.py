"""What tuning needs of a target: its records, and a safe place to run a candidate."""
