"""The runs lined up by stack: what happened on each, and how it stands."""
