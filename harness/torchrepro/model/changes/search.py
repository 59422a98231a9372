"""The search over versions. It knows nothing of stacks: only places, and answers about them."""

from collections.abc import Callable
from enum import Enum


class Likeness(Enum):
    OLD = "old"
    """It behaves as the oldest version does."""
    NEW = "new"
    UNKNOWN = "unknown"


def narrow(old: int, new: int, ask: Callable[[int], Likeness]) -> tuple[int, int]:
    """The nearest pair of an OLD place and a later NEW one. All between them is UNKNOWN.

    `old` and `new` are already known, and no place is asked about twice.
    """
    unknown: set[int] = set()
    while open_places := [place for place in range(old + 1, new) if place not in unknown]:
        place = open_places[len(open_places) // 2]
        answer = ask(place)
        if answer is Likeness.OLD:
            old = place
        elif answer is Likeness.NEW:
            new = place
        else:
            unknown.add(place)
    return old, new
