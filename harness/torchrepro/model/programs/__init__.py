"""Users' own programs: their commands, and what watching them has shown."""
