"""Tensors as such: finding them in values, telling the plain ones, and the memory behind them."""
