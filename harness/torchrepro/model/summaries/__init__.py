"""A run, or a comparison of two, as it is put to a reader."""
