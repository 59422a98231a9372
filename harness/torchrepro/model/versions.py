"""Versions and ranges as users write them: `2.5` means any 2.5.x, `2.4..2.6` all between."""

import bisect
import contextlib
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from torchrepro.model.errors import UserError
from torchrepro.shared.messages.stacks import Stack

PART_NAMES = {"torch": "torch", "cudnn": "cuDNN"}
LATEST = "latest"
_LONGEST = 100


def parse(word: str) -> Version:
    try:
        if len(word) <= _LONGEST:
            return Version(word)
    except InvalidVersion:
        pass
    raise UserError(f"{word[:_LONGEST]!r} is no version; write one such as 2.5 or 2.5.1")


def is_series(wanted: str) -> bool:
    """Whether it is plain numbers, which stand for every version that starts with them."""
    return parse(wanted).base_version == str(parse(wanted))


def matches(wanted: str, version: str) -> bool:
    asked, found = parse(wanted), parse(version)
    if not is_series(wanted):
        return asked in (found, Version(found.public))
    padded = (*found.release, 0, 0)
    return padded[: len(asked.release)] == asked.release


def pick(what: str, wanted: str, available: Iterable[str]) -> list[str]:
    """The versions that `wanted` stands for, oldest first."""
    ordered = sorted(set(available), key=Version)
    found = ordered if wanted == LATEST else [each for each in ordered if matches(wanted, each)]
    if found:
        return found
    if not ordered:
        raise UserError(f"no version of {what} is on offer for this machine and Python")
    place = bisect.bisect([Version(each) for each in ordered], parse(wanted))
    nearest = ordered[max(place - 2, 0) : place + 2]
    raise UserError(f"{what} {wanted} is not on offer; the nearest are {', '.join(nearest)}")


def parse_range(words: str) -> tuple[str, str]:
    first, dots, last = (part.strip() for part in words.partition(".."))
    if not dots or not first or not last:
        raise UserError(f"{words[:_LONGEST]!r} is no range; write OLD..NEW, such as 2.4..2.6")
    parse(first)
    if last != LATEST and parse(first) > parse(last) and not matches(last, first):
        raise UserError(f"the range {words} is reversed; write {last}..{first}")
    return first, last


def between(what: str, words: str, available: Iterable[str]) -> list[str]:
    first, last = parse_range(words)
    ordered = sorted(set(available), key=Version)
    low, high = pick(what, first, ordered)[0], pick(what, last, ordered)[-1]
    found = ordered[ordered.index(low) : ordered.index(high) + 1]
    if len(found) < 2:
        raise UserError(f"{words} holds only {what} {low}; a search needs two versions")
    return found


def in_range(version: str | None, wanted: str | None) -> bool:
    """A nightly or a local build counts as its release, and a bare "2.5" means any 2.5.x."""
    if wanted is None:
        return True
    try:
        return version is not None and Version(version).base_version in specifiers(wanted)
    except InvalidVersion:
        return False


def specifiers(wanted: str) -> SpecifierSet:
    bare = re.fullmatch(r"\s*(\d+(\.\d+)*)\s*", wanted)
    return SpecifierSet(f"=={bare[1]}.*" if bare else wanted)


def order_warning(named: Sequence[tuple[str, Stack]]) -> str | None:
    """Stacks that were given newest first make a break read as a fix."""
    for (first, one), (second, other) in pairwise(named):
        part = "cudnn" if one.torch == other.torch else "torch"
        old, new = getattr(one, part), getattr(other, part)
        with contextlib.suppress(InvalidVersion):
            if old and new and Version(old.partition("+")[0]) > Version(new.partition("+")[0]):
                return (
                    f"the stacks are not oldest first: {first} has {PART_NAMES[part]} {old}, and "
                    f"then {second} has {new}, so a break reads as a fix and a fix as a break"
                )
    return None
