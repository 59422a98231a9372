"""Seeing the calls of a running program, with the line that made each. It judges nothing."""
