"""`torchrepro.check()` and `torchrepro.capture()`: watching a block of code in its own process."""
