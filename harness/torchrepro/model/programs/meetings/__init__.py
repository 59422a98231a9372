"""Holding two runs of one model against each other, by what each noted at their meeting points."""
