"""Checking the kernels that are not torch's, and following what they do to the program."""
