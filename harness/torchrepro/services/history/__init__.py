"""Stored runs and nightly reports."""
