"""Noticing NaN and Inf, and tracing them to their source."""
