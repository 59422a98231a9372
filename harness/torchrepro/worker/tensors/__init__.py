"""Tensors as such: finding them in arguments, and the memory behind them."""
