"""Holding compiled work against the operators that its own Python calls."""
