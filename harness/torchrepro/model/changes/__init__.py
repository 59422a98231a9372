"""What changed between results, in outcome and in time."""
