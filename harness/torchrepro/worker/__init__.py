"""Runs inside the interpreter under test: the standard library and torch alone, Python 3.9+."""
