"""Holding one output against its right values and an allowance. Pure functions."""
