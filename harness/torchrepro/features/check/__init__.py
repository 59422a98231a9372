"""`check`: every operator of a user's own program, against an independent reference."""
