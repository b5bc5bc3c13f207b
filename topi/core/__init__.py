"""What an operator is: its definition, and the implementations and schedules that targets register for it."""
