"""Checking a user's own program on one stack, or on two."""
