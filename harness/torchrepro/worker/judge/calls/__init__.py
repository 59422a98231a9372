"""A live call of one of torch's operators, and the dispatch mode that meets it."""
