"""Recognises contractions, reductions and patterns of access, for the hooks that schedule them."""
