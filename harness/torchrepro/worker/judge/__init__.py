"""Whether a step's values are right: the reference, the allowance and the verdict."""
