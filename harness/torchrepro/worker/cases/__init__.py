"""What a case is made of: the decorator, its inputs, its file, and plain scripts."""
