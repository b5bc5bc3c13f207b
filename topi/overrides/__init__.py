"""What is particular to one operator on one key, a key to a file. Importing these loads no device library."""
