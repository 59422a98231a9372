"""Holding two runs together: call by call, or at their model. docs/upgrade-gate.md has both."""
