"""A cell: its name, its mode, and the record of what it did."""
