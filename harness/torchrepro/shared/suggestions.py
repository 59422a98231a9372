"""The nearest known names to a misspelt one."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def unknown(what: str, name: object, choices: Iterable[str]) -> str:
    """Say that `name` is no known `what`, with the nearest that are."""
    known = sorted(set(choices))
    near = difflib.get_close_matches(str(name), known, n=3, cutoff=0.6)
    near = near or [each for each in known if name and str(name) in each][:3]
    if near:
        return f"unknown {what} {name!r}; did you mean {' or '.join(map(repr, near))}?"
    listed = f"; choose from {', '.join(known)}" if 0 < len(known) <= 12 else ""
    return f"unknown {what} {name!r}{listed}"
