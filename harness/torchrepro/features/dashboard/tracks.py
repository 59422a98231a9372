"""Runs lined up by stack, and turned into one series for each cell."""

from __future__ import annotations

import dataclasses
import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchrepro.features.dashboard.digests import Basis, Digest, Key, Layout, Sight, sight
from torchrepro.model.nights import Report
from torchrepro.model.records import Header
from torchrepro.protocol import Stack

Identity = tuple[str, str]
"""A name and its hardware."""


@dataclass(frozen=True)
class Series:
    """One cell over a track's runs. Where a run lacks it there is None, or NaN."""

    sights: Sequence[Sight | None]
    bases: Sequence[Basis | None]
    low: array[float]
    median: array[float]
    high: array[float]


@dataclass(frozen=True)
class Track:
    """One environment on one kind of hardware, through whatever versions it has held."""

    name: str
    hardware: str
    runs: Sequence[Digest] = ()
    series: Mapping[Key, Series] = dataclasses.field(default_factory=dict)
    reports: Mapping[str, Report] = dataclasses.field(default_factory=dict)
    """By the id of their run."""
    epochs: Sequence[range] = ()
    """The stretches of runs over which the software stayed the same."""


def identity(header: Header) -> Identity:
    stack = header.stack
    return header.environment or versions(stack), stack.gpu or stack.processor


def versions(stack: Stack) -> str:
    cudnn = f", cuDNN {stack.cudnn}" if stack.gpu and stack.cudnn else ""
    return f"torch {stack.torch}{cudnn}"


def software(stack: Stack) -> dict[str, str | None]:
    return {
        "torch": stack.torch,
        "cuDNN": stack.cudnn,
        "CUDA": stack.cuda,
        "driver": stack.driver,
        "oneDNN": stack.onednn,
        "torchvision": stack.torchvision,
        "Python": stack.python,
    }


def line_up(runs: Sequence[Digest], reports: Sequence[Report]) -> list[Track]:
    grouped = defaultdict(list)
    for run in runs:
        grouped[identity(run.header)].append(run)
    by_run = {report.run: report for report in reports if report.run}
    return [_track(who, members, by_run) for who, members in grouped.items()]


def _track(who: Identity, runs: list[Digest], by_run: Mapping[str, Report]) -> Track:
    reports = {run.header.id: by_run[run.header.id] for run in runs if run.header.id in by_run}
    epochs, start = [], 0
    for _, members in itertools.groupby(software(run.header.stack) for run in runs):
        epochs.append(range(start, start := start + len(list(members))))
    return Track(*who, runs, _transpose(runs, reports), reports, epochs)


def _transpose(runs: list[Digest], reports: Mapping[str, Report]) -> dict[Key, Series]:
    """Widen each run to every key, lay them end to end, and slice: no loop over cells."""
    layouts = {run.layout for run in runs}
    keys = sorted({key for layout in layouts for key in layout.keys})
    places = {layout: _places(layout, keys) for layout in layouts}
    sights: list[Sight | None] = []
    bases: list[Basis | None] = []
    times = array("f")
    for run in runs:
        seen = _with_flakes(run, reports.get(run.header.id))
        if (place := places[run.layout]) is None:
            sights += seen
            bases += run.layout.bases
            times += run.times
            continue
        sights += _widened(seen, place[0], None)
        bases += _widened(run.layout.bases, place[0], None)
        times.extend(_widened(run.times, place[1], math.nan))
    width = len(keys)
    return {
        key: Series(
            sights[column::width],
            bases[column::width],
            *(times[3 * column + part :: 3 * width] for part in range(3)),
        )
        for column, key in enumerate(keys)
    }


def _places(layout: Layout, keys: list[Key]) -> tuple[list[int], list[int]] | None:
    """Where each key's sight and times lie in a run; -1 for nowhere. None if it has them all."""
    if len(layout.keys) == len(keys):
        return None
    index = {key: place for place, key in enumerate(layout.keys)}
    places = [index.get(key, -1) for key in keys]
    return places, [-1 if place < 0 else 3 * place + part for place in places for part in range(3)]


def _widened(values: Sequence[Any], places: list[int], absent: object) -> list[Any]:
    return list(map([*values, absent].__getitem__, places))


def _with_flakes(run: Digest, report: Report | None) -> Sequence[Sight]:
    flaky = {finding.id for finding in report.findings if finding.flaky} if report else None
    if not flaky:
        return run.sights
    return [
        sight(seen.outcome.value, None, seen.checked, seen.signature, True)
        if key in flaky and seen.outcome.failed
        else seen
        for key, seen in zip(run.layout.keys, run.sights, strict=True)
    ]
