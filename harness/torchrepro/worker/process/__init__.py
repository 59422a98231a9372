"""The worker's processes: the fork server, a child and its cell, and a captured program."""
