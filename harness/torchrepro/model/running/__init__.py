"""Decisions within a run: its options, the order of its cells, and which share a process."""
