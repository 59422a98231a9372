"""Known failures: expectations, and what a bundled fault needs of a call."""
