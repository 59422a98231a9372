"""What changed from run to run on one track."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from torchrepro.features.dashboard.digests import Key, Sight
from torchrepro.features.dashboard.tracks import Series, Track
from torchrepro.model import signatures, steps, text
from torchrepro.model.records import Expected
from torchrepro.model.steps import Step
from torchrepro.protocol import Outcome


class Kind(Enum):
    BROKE = "broke"
    CHANGED = "fails differently"
    FOUND = "failed at first run"
    FLAKY = "flaky"
    LOST = "lost coverage"
    SLOWER = "slower"
    SLOW_ONCE = "slow once"
    FIXED = "fixed"
    FASTER = "faster"


@dataclass(frozen=True)
class Change:
    kind: Kind
    key: Key
    at: int
    """The run that showed it."""
    detail: str
    since: int | None = None
    """The run that it is measured against."""
    known: bool = False
    undone: bool = False


def of_outcomes(key: Key, series: Series) -> list[Change]:
    """Each cell is held against its own last result, so a run that lacks it hides nothing."""
    found: list[Change] = []
    last: Sight | None = None
    since, at, lost = None, 0, False
    for seen, stretch in itertools.groupby(series.sights):
        start, at = at, at + len(list(stretch))
        if seen is None:
            continue
        detail = signatures.headline(seen.outcome.value, seen.signature)
        if not seen.outcome.ran or _went_unchecked(last, seen):
            detail = "its values are no longer checked" if seen.outcome.ran else detail
            if last is not None and not lost:
                found.append(Change(Kind.LOST, key, start, detail, since))
            lost = True
            continue
        if lost:
            found = _undo(found, Kind.LOST)
        lost = False
        if seen.flaky:
            found.append(Change(Kind.FLAKY, key, start, detail, since))
            continue
        if kind := _kind(last, seen):
            if kind is Kind.FIXED and last is not None:
                found = _undo(found, Kind.BROKE, Kind.CHANGED, Kind.FOUND)
                detail = f"was {signatures.headline(last.outcome.value, last.signature)}"
            elif kind is Kind.BROKE:
                found = _undo(found, Kind.FIXED)
            found.append(Change(kind, key, start, detail, since, seen.expected is Expected.KNOWN))
        last, since = seen, at - 1
    return found


def _went_unchecked(last: Sight | None, seen: Sight) -> bool:
    """Wrong values that nobody looks at any more are not fixed."""
    judged = last is not None and last.checked and last.outcome in (Outcome.PASS, Outcome.WRONG)
    return judged and seen.outcome is Outcome.PASS and not seen.checked


def _kind(last: Sight | None, seen: Sight) -> Kind | None:
    if seen.outcome is Outcome.PASS:
        return Kind.FIXED if last is not None and last.outcome.failed else None
    if last is None:
        return None if seen.expected is Expected.KNOWN else Kind.FOUND
    if last.outcome is Outcome.PASS:
        return Kind.BROKE
    same = (last.outcome, last.signature) == (seen.outcome, seen.signature)
    return None if same or seen.expected is Expected.KNOWN else Kind.CHANGED


def _undo(found: list[Change], *kinds: Kind) -> list[Change]:
    return [
        dataclasses.replace(each, undone=True) if each.kind in kinds and not each.undone else each
        for each in found
    ]


def steps_of(track: Track) -> dict[Key, list[Step]]:
    """Timings are compared only while the case, its threads and its processor stay the same."""
    processors = [run.header.stack.processor for run in track.runs]
    mixed = len(set(processors)) > 1
    found = {}
    for key, series in track.series.items():
        bases: Sequence[object] = series.bases
        if mixed and key[2].startswith("cpu"):
            bases = list(zip(bases, processors, strict=True))
        each = [step for runs in _comparable(series, bases) for step in _steps(series, runs)]
        found[key] = sorted(each, key=lambda step: step.at)
    return found


def of_steps(track: Track, key: Key, found: Sequence[Step]) -> Iterator[Change]:
    medians = track.series[key].median
    for step, following in itertools.zip_longest(found, found[1:]):
        slower = step.ratio > 1
        detail = (
            f"{max(step.ratio, 1 / step.ratio):.2f}x {'slower' if slower else 'faster'}: "
            f"{text.seconds(step.before)} to {text.seconds(step.after)}"
        )
        since = next(at for at in reversed(range(step.at)) if medians[at] > 0)
        alone = sum(map(math.isfinite, medians[step.at :])) == 1
        if alone and any(since in epoch and step.at in epoch for epoch in track.epochs):
            # One run, and no new version to explain it: as likely a busy machine.
            yield from [Change(Kind.SLOW_ONCE, key, step.at, detail, since)] * slower
            continue
        undone = following is not None and following.settled and (following.ratio > 1) != slower
        kind = Kind.SLOWER if slower else Kind.FASTER
        yield Change(kind, key, step.at, detail, since, undone=undone)


def of_track(track: Track, found: Mapping[Key, Sequence[Step]]) -> list[Change]:
    return [
        change
        for key, series in track.series.items()
        for change in (*of_outcomes(key, series), *of_steps(track, key, found[key]))
    ]


def _comparable(series: Series, bases: Sequence[object]) -> list[list[int]]:
    timed = list(itertools.compress(itertools.count(), map(math.isfinite, series.median)))
    groups: dict[object, list[int]] = defaultdict(list)
    for basis, runs in itertools.groupby(timed, bases.__getitem__):
        groups[basis] += runs
    return list(groups.values())


def _steps(series: Series, runs: list[int]) -> list[Step]:
    spread = max(math.log(series.high[at] / series.low[at]) for at in runs[-steps.SETTLED :])
    found = steps.find(list(map(series.median.__getitem__, runs)), spread)
    return [dataclasses.replace(step, at=runs[step.at]) for step in found]
