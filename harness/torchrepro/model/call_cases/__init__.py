"""A call as the text of a case: the one writer behind `capture`, `check` and `fuzz`."""
