"""What both the runner and the worker import. It needs only the standard library of Python 3.9."""
