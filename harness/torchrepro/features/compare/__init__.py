"""Running two stacks in turn, in order to compare them."""
