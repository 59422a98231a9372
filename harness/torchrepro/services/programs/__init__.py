"""Running users' own programs: their commands, their folders and their watched processes."""
