"""Oracles for kernels that are not torch's, and so have no float64 form."""
