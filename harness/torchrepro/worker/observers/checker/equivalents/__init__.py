"""Tensors that are more than strides over memory, judged through their plain equivalents."""
