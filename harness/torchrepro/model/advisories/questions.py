"""Which advisories bear on the versions that someone names."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from packaging.utils import canonicalize_name
from packaging.version import Version

from torchrepro.model import versions
from torchrepro.model.advisories import ranges
from torchrepro.model.advisories.ranges import Range, Status
from torchrepro.model.advisories.records import Advisories, Advisory, Release, Versions, release
from torchrepro.model.errors import UserError
from torchrepro.shared.suggestions import unknown

_MOST_MINORS_AHEAD = 12
_LONGEST = 100


@dataclass(frozen=True)
class VersionQuery:
    asked: tuple[Versions, ...] = ()
    """Several where a series such as 2.1 was measured more than once, and none for "any"."""
    remarks: tuple[str, ...] = ()
    """How the words were read, and what was not measured."""

    def status(self, found: Range) -> Status | None:
        statuses = (found.status(each) for each in self.asked if each.bears_on(found.first))
        return min(statuses, key=lambda each: each.rank, default=None)


@dataclass(frozen=True)
class AdvisoryAnswer:
    advisory: Advisory
    ranges: tuple[tuple[Range, Status | None], ...]

    @property
    def status(self) -> Status | None:
        statuses = [status for _, status in self.ranges if status]
        return min(statuses, key=lambda each: each.rank, default=None)


def question(
    advisories: Advisories,
    torch: str | None,
    cudnn: str | None,
    packages: Iterable[Sequence[str]] = (),
) -> VersionQuery:
    """Raises `UserError` for a word that is no version, or that no release could have."""
    torches, first = _read("torch", torch, advisories.torch)
    cudnns, second = _read("cuDNN", cudnn and _dotted(cudnn), advisories.cudnn)
    asked, remarks = (
        [Versions(*each) for each in itertools.product(torches, cudnns)],
        [first, second],
    )
    for name, word in packages:
        if (package := canonicalize_name(name)) not in advisories.packages:
            raise UserError(unknown("package with advisories", name, advisories.packages))
        found, remark = _read(package, word, advisories.packages[package])
        asked += [Versions(None, package=Release(package, each)) for each in found if each]
        remarks.append(remark)
    return VersionQuery(tuple(filter(any, asked)), tuple(filter(None, remarks)))


def answers(advisories: Advisories, asked: VersionQuery) -> list[AdvisoryAnswer]:
    """The worst status first, and silent faults before the others.

    A question is answered by the faults of what it names, so one that names only cuDNN by the
    faults that need cuDNN.
    """
    found = []
    for advisory in advisories.by_case.values():
        bearing = [r for r in ranges.of_advisory(advisory) if asked.status(r) or not asked.asked]
        if bearing:
            found.append(AdvisoryAnswer(advisory, tuple((r, asked.status(r)) for r in bearing)))
    return sorted(found, key=lambda a: (a.status.rank if a.status else 0, not a.advisory.is_silent))


def _read(
    what: str, word: str | None, measured: Sequence[Version]
) -> tuple[Sequence[Version | None], str | None]:
    if word is None:
        return [None], None
    wanted = _version(what, word.strip(), measured)
    if len(wanted.release) == 2 and not wanted.is_prerelease:
        found = [each for each in measured if versions.matches(wanted.base_version, str(each))]
        if found:
            return found, f"{what} {wanted} is read as {' and '.join(map(str, found))}."
    exact = release(str(wanted))
    if exact in measured:
        return [exact], f"{what} {wanted} is read as {exact}." if wanted != exact else None
    below = [f"{each} before it" for each in measured if each < exact][-1:]
    above = [f"{each} after it" for each in measured if each > exact][:1]
    nearest = " and ".join([*below, *above])
    return [exact], f"No published run has {what} {wanted}. The nearest measured: {nearest}."


def _version(what: str, word: str, measured: Sequence[Version]) -> Version:
    if not measured:
        raise UserError(f"no published run has measured any version of {what}")
    try:
        wanted = versions.parse(word)
    except UserError:
        wanted = None
    if wanted and _could_exist(wanted, measured):
        return wanted
    known = f"published runs cover {what} {measured[0]} to {measured[-1]}"
    guess = _guess(word, measured)
    advice = f"did you mean {guess}?" if guess else f"write one such as {measured[-1]}"
    problem = "is no known release" if wanted else "is no version"
    raise UserError(f"{word[:_LONGEST]!r} {problem} of {what}; {advice} ({known})")


def _could_exist(wanted: Version, measured: Sequence[Version]) -> bool:
    """Releases that are newer than the runs must be answered too, but 2.51 is a slip."""
    is_near = measured[0].major - 1 <= wanted.major <= measured[-1].major + 1
    if len(wanted.release) < 2 or not is_near:
        return False
    last = max((each.minor for each in measured if each.major == wanted.major), default=None)
    is_closed = last is not None and wanted.major < measured[-1].major
    return wanted.minor <= (last or 0) + (0 if is_closed else _MOST_MINORS_AHEAD)


def _guess(word: str, measured: Sequence[Version]) -> str | None:
    """A measured release or series with the same digits, or else the same numbers with dots."""
    numbers = re.findall(r"[0-9]+", word[:_LONGEST].partition("+")[0])
    names = [name for each in measured for name in (f"{each.major}.{each.minor}", str(each))]
    dotted = ".".join(numbers)
    same = [name for name in names if name.replace(".", "") == "".join(numbers)]
    if dotted not in names and same:
        return same[0]
    return dotted if numbers and _could_exist(Version(dotted), measured) else None


def _dotted(cudnn: str) -> str:
    """`torch.backends.cudnn.version()` gives 91900 for 9.19.0, and 8902 for 8.9.2."""
    found = re.fullmatch(r"(9)(\d\d)(\d\d)|([78])(\d)(\d\d)", cudnn.strip(), re.ASCII)
    return ".".join(str(int(each)) for each in found.groups() if each) if found else cudnn
