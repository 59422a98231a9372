"""A failing case as a standalone script and a bug report."""
