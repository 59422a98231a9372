"""`torchrepro fuzz`: looking for faults that nobody has reported."""
