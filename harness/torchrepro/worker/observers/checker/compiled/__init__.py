"""Compiled functions, exported programs and CUDA graphs, each held against its source."""
