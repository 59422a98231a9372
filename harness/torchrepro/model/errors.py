"""The problems that reach a user as one message, and the exit statuses."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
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


def unknown(what: str, name: object, choices: Iterable[str]) -> str:
    """Say that `name` is no known `what`, with the nearest that are."""
    known = sorted(set(choices))
    near = difflib.get_close_matches(str(name), known, n=3, cutoff=0.6)
    near = near or [each for each in known if name and str(name) in each][:3]
    if near:
        return f"unknown {what} {name!r}; did you mean {' or '.join(map(repr, near))}?"
    listed = f"; choose from {', '.join(known)}" if 0 < len(known) <= 12 else ""
    return f"unknown {what} {name!r}{listed}"
