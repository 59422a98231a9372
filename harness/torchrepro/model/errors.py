"""The problems that reach a user as one message, and the exit statuses."""

from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    UNKNOWN = 125
    """Nothing can be said of the stack. `git bisect run` reads this as "skip"."""
    INTERRUPTED = 130


class UserError(Exception):
    """Bad usage or input. Its text names the file and the cause."""

    status = Exit.USAGE


class StackError(UserError):
    """The stack cannot be tested at all."""

    status = Exit.UNKNOWN
