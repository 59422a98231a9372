"""A run boiled down to what history needs, so that a year of runs fits in memory."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import zlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from torchrepro.codec import decode, encode
from torchrepro.model.errors import UserError
from torchrepro.model.records import FORMAT, Absence, Expected, Header
from torchrepro.protocol import Outcome
from torchrepro.services.history import store

Key = tuple[str, str, str]
Basis = tuple[str | None, int | None]
"""A cell's source hash and thread count. Timings compare only on one basis."""
Packed = tuple[str, bytes, bytes]
"""A digest as it crosses processes and lies in the cache: facts, layout and numbers."""

_UNTIMED = (math.nan,) * 3
_FAILURES = {outcome.value for outcome in Outcome if outcome.failed}
_TIMING = ', "timing": '
_DECODER = json.JSONDecoder()
_TEXT = (str, type(None))


@dataclass(frozen=True, eq=False)
class Sight:
    """What a cell was seen to do. `sight()` makes equal ones identical, which is quick to test."""

    outcome: Outcome
    expected: Expected | None
    checked: bool
    signature: str | None
    """For a skip, its reason."""
    flaky: bool

    @property
    def out_of_reach(self) -> bool:
        return self.outcome is Outcome.SKIP and (self.signature or "").startswith("runs only on")


@functools.cache
def sight(
    outcome: str, expected: str | None, checked: bool, signature: str | None, flaky: bool, /
) -> Sight:
    known = None if expected is None else Expected(expected)
    return Sight(Outcome(outcome), known, checked, signature, flaky)


@dataclass(frozen=True, eq=False)
class Layout:
    """A run's cells in order. Most runs share theirs with the night before."""

    keys: tuple[Key, ...]
    bases: tuple[Basis, ...]


@dataclass(frozen=True)
class Digest:
    path: Path
    header: Header
    when: datetime
    finished: bool
    layout: Layout
    sights: list[Sight]
    times: array[float]
    """Each cell's lower quartile, median and upper quartile in turn, or three NaNs."""


def moment(stamp: str) -> datetime:
    try:
        when = datetime.fromisoformat(stamp.replace("Z", "+00:00"))
        when = when.replace(tzinfo=when.tzinfo or timezone.utc).astimezone(timezone.utc)
        if when.year >= 1970:
            return when
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"started: {stamp[:60]!r} is not a time")


def pack(path: Path) -> Packed:
    """Raises `UserError` for a damaged file."""
    with contextlib.suppress(Exception):
        return _pack(_plain_records(path))
    # The store's reader is several times slower, but it reads every form and words each fault.
    run = store.read_run(path)
    records = [{"kind": "run", "format": FORMAT, **encode(run.header)}]
    records += [{"kind": "cell", **encode(cell)} for cell in run.cells]
    try:
        return _pack(iter(records + [{"kind": "end"}] * bool(run.finished)))
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None


def unpack(path: Path, packed: Packed) -> Digest:
    facts = json.loads(packed[0])
    header, layout = decode(Header, facts["header"]), _layout(packed[1])
    table = [sight(*each, False) for each in facts["sights"]]
    codes, times = array("I"), array("f")
    split = len(layout.keys) * codes.itemsize
    codes.frombytes(packed[2][:split])
    times.frombytes(packed[2][split:])
    sights = list(map(table.__getitem__, codes))
    return Digest(path, header, moment(header.started), facts["finished"], layout, sights, times)


def header_of(path: Path) -> Header | None:
    """Whose run a damaged file holds, if its first line still says."""
    try:
        with path.open("rb") as file:
            header = decode(Header, json.loads(file.readline(1 << 20)))
        moment(header.started)
    except (OSError, ValueError, RecursionError):
        return None
    return header


def _plain_records(path: Path) -> Iterator[Any]:
    if path.stat().st_size > store.MOST_BYTES:
        raise ValueError("too large")
    with path.open(encoding="utf-8", buffering=1 << 18) as file:
        yield from map(_record, file)


def _record(line: str) -> Any:
    """Most of a cell's line is the same every night, so only its timing is parsed each time.

    The marks hold bare quotes, and so cannot stand inside a JSON string.
    """
    head, _, rest = line.partition(', "errors": [')
    if (start := rest.find(_TIMING)) < 0:
        return json.loads(line)
    timing, end = _DECODER.raw_decode(rest, start + len(_TIMING))
    threads, _, tail = rest[end:].partition(', "duration_s": ')
    return {**_steady(head, threads, tail.partition(",")[2]), "timing": timing}


@functools.lru_cache(maxsize=1 << 13)
def _steady(head: str, threads: str, tail: str) -> Any:
    return json.loads(f"{head}{threads},{tail}")


def _pack(records: Iterator[Any]) -> Packed:
    first = next(records)
    if first["kind"] != "run" or first["format"] != FORMAT:
        raise ValueError("not a run of this format")
    header = decode(Header, first)
    moment(header.started)
    cells, finished = _cells(records)
    rows, codes, times = [], array("I"), array("f")
    table: dict[tuple[Any, ...], int] = {}
    for key in sorted(cells):
        basis, seen, quartiles = cells[key]
        rows.append(key + basis)
        codes.append(table.setdefault(seen, len(table)))
        times.extend(quartiles)
    for outcome, expected, checked, signature in table:
        if type(checked) is not bool or not isinstance(signature, _TEXT):
            raise TypeError
        sight(outcome, expected, checked, signature, False)
    layout = _compressed(json.dumps(rows))
    _layout(layout)
    facts = {"header": encode(header), "finished": finished, "sights": list(table)}
    return json.dumps(facts), layout, codes.tobytes() + times.tobytes()


def _cells(records: Iterable[Any]) -> tuple[dict[Key, tuple[Any, Any, Any]], bool]:
    cells: dict[Key, tuple[Any, Any, Any]] = {}
    finished = False
    for record in records:
        if record["kind"] != "cell":
            finished = {"end": True}[record["kind"]]
            continue
        get, outcome = record.get, record["outcome"]
        signature = get("message") if outcome == "skip" else get("signature")
        key = (record["case"], record["variant"], record["mode"])
        if (outcome == "skip" and signature == Absence.NO_GPU.value) or (
            key in cells and cells[key][1][0] in _FAILURES  # A cell run twice keeps its failure.
        ):
            continue
        timing = get("timing") if outcome == "pass" or outcome == "slow" else None
        cells[key] = (
            (get("source_hash"), get("threads")),
            (outcome, get("expected"), get("checked", True), signature),
            _UNTIMED if timing is None else _quartiles(timing),
        )
    return cells, finished


def _quartiles(timing: Any) -> tuple[float, float, float]:
    middle = timing["median_s"]
    if timing.get("disturbed"):
        return _UNTIMED
    samples = sorted(timing.get("samples_s") or [middle])
    low, high = samples[len(samples) // 4], samples[-1 - len(samples) // 4]
    if not 1e-12 < middle < 1e12:
        return _UNTIMED
    return (low, middle, high) if 1e-12 < low <= middle <= high < 1e12 else (middle,) * 3


@functools.lru_cache(maxsize=64)
def _compressed(text: str) -> bytes:
    return zlib.compress(text.encode())


@functools.lru_cache(maxsize=256)
def _layout(blob: bytes) -> Layout:
    rows = [_row(*row) for row in json.loads(zlib.decompress(blob))]
    return Layout(tuple(key for key, _ in rows), tuple(basis for _, basis in rows))


@functools.cache
def _row(case: str, variant: str, mode: str, source_hash: str, threads: int) -> tuple[Key, Basis]:
    named = all(type(each) is str for each in (case, variant, mode))
    if not (named and isinstance(source_hash, _TEXT) and isinstance(threads, int | None)):
        raise TypeError
    return (case, variant, mode), (source_hash, threads)
