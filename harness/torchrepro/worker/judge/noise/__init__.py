"""Measuring what rounding may do: perturbed runs, near ties and symmetries."""
