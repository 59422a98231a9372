"""Single calls of kernels that are not torch's: naming, describing and judging them."""
