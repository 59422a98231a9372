"""Recording the operator calls of a user's program as a case file."""
