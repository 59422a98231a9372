"""Ways to an operator's right values: float64 kernels, formulas and cross-checks."""
