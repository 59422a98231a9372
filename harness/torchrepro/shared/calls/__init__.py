"""An operator call as data: its description, its valid inputs, and what is found out about it."""
