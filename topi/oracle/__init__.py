"""What an operator's definition gives, and how far a correct result may lie from that. Tuning and testing use it."""
