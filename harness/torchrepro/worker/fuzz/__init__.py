"""Making calls that nobody has tried, and checking them."""
