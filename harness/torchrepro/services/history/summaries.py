"""A run reduced to what history needs, so that a year of runs fits in memory and in a cache."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import sqlite3
import zlib
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Absence, Cell, Header, by_id
from torchrepro.model.changes.transitions import Behaviour
from torchrepro.model.errors import UserError
from torchrepro.services.cache import digest, root
from torchrepro.services.history import store
from torchrepro.shared.codec import decode, encode
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.progress import Timing

Basis = tuple[str | None, int | None]
"""A cell's source hash and thread count. Timings compare only on one basis."""
Packed = tuple[str, bytes, bytes]
"""A summary as it crosses processes and lies in the cache: facts, layout and numbers."""

_NO_QUARTILES = (math.nan,) * 3
_UNTIMED = (*_NO_QUARTILES, math.nan, math.nan)
_STEADY_KEYS = (
    *CellId._fields,
    *("outcome", "checked", "expected", "matches_report", "source_hash", "threads", "absence"),
)
_TIMED = (Outcome.PASS, Outcome.SLOW)
_MOST_REMEMBERED = 1 << 14
_CACHE_FORMAT = 5
_TABLE = "summaries(stamp TEXT PRIMARY KEY, facts TEXT, layout BLOB, numbers BLOB)"


@dataclass(frozen=True, eq=False)
class CellOrder:
    """A run's cells in sorted order. Most runs share theirs with the night before."""

    ids: tuple[CellId, ...]
    bases: tuple[Basis, ...]


@dataclass(frozen=True)
class RunSummary:
    path: Path
    header: Header
    when: datetime
    finished: bool
    layout: CellOrder
    behaviours: list[Behaviour]
    times: tuple[array[float], ...]
    """The cells' lower quartiles, medians, upper quartiles, kernel times, and the medians of
    disturbed timings, which have no quartiles. NaN is no time."""


class _Steady(NamedTuple):
    """The part of a cell that is the same on most nights, with its JSON for `pack`."""

    cell: Cell
    id: CellId
    layout_json: str
    behaviour_json: str


_remembered: dict[object, _Steady] = {}


def pack(path: Path) -> Packed:
    """Raises `UserError` or `ValueError` for a damaged file."""
    header, records, finished = store.read_records(path, _read_cell)
    store.parse_time(header.started)
    rows = {row[0].id: row for row in records}
    if len(rows) < len(records):
        chosen = by_id(steady.cell for steady, _ in records)
        rows |= {s.id: (s, times) for s, times in records if s.cell is chosen[s.id]}
    ordered = [row for _, row in sorted(rows.items()) if row[0].cell.absence is not Absence.NO_GPU]
    table: dict[str, int] = {}
    codes = array("I", [table.setdefault(each.behaviour_json, len(table)) for each, _ in ordered])
    times = array("f", [value for _, values in ordered for value in values])
    facts = {"header": encode(header), "finished": bool(finished), "behaviours": list(table)}
    layout = _compressed(",".join(each.layout_json for each, _ in ordered))
    return json.dumps(facts), layout, codes.tobytes() + times.tobytes()


def unpack(path: Path, packed: Packed) -> RunSummary:
    facts = json.loads(packed[0])
    header, layout = decode(Header, facts["header"]), _layout(packed[1])
    table = [_behaviour(each, header.judge) for each in facts["behaviours"]]
    split = len(layout.ids) * array("I").itemsize
    codes, times = array("I", packed[2][:split]), array("f", packed[2][split:])
    when, behaviours = store.parse_time(header.started), list(map(table.__getitem__, codes))
    parts = tuple(times[part :: len(_UNTIMED)] for part in range(len(_UNTIMED)))
    return RunSummary(path, header, when, facts["finished"], layout, behaviours, parts)


def _read_cell(record: Any) -> tuple[_Steady, tuple[float, ...]]:
    """Decoding a record costs several times its parsing, so it is done once for each behaviour."""
    get = record.get
    reason, faults = get("signature") or get("message"), get("faults")
    key = (*map(get, _STEADY_KEYS), reason, str(faults) if faults else None)
    try:
        steady = _remembered.get(key) or _remember(key, store.cell_of(record))
        is_timed = steady.cell.outcome in _TIMED and get("timing")
        return steady, _times(record["timing"]) if is_timed else _UNTIMED
    except (TypeError, LookupError, AttributeError):
        store.cell_of(record)  # This raises an error that names the damaged field.
        raise


def _remember(key: object, cell: Cell) -> _Steady:
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    layout = json.dumps([*cell.id, cell.source_hash, cell.threads])
    _remembered[key] = _Steady(cell, cell.id, layout, json.dumps(encode(Behaviour.of(cell))))
    return _remembered[key]


def timings(path: Path) -> dict[CellId, Timing]:
    """The whole timings of a run, which its summary lacks. A file that has gone gives none."""
    try:
        cells = by_id(store.read_run(path).cells)
    except UserError:
        return {}
    return {name: cell.timing for name, cell in cells.items() if cell.timing}


def _times(timing: Any) -> tuple[float, ...]:
    kernels, middle = _plausible(timing.get("device_s") or 0), _plausible(timing["median_s"])
    if timing.get("disturbed") or math.isnan(middle):
        return (*_NO_QUARTILES, kernels, middle)
    samples = sorted(timing.get("samples_s") or [middle])
    low, high = samples[len(samples) // 4], samples[-1 - len(samples) // 4]
    if not 1e-12 < low <= middle <= high < 1e12:
        low = high = middle
    return low, middle, high, kernels, math.nan


def _plausible(seconds: float) -> float:
    return seconds if 1e-12 < seconds < 1e12 else math.nan


@functools.cache
def _behaviour(stored: str, judge: int) -> Behaviour:
    """Equal behaviours become one object, which makes long histories small and quick to scan."""
    return decode(Behaviour, json.loads(stored) | {"judge": judge})


@functools.lru_cache(maxsize=64)
def _compressed(rows: str) -> bytes:
    return zlib.compress(f"[{rows}]".encode())


@functools.lru_cache(maxsize=256)
def _layout(blob: bytes) -> CellOrder:
    rows = [_row(*row) for row in json.loads(zlib.decompress(blob))]
    return CellOrder(tuple(cell for cell, _ in rows), tuple(basis for _, basis in rows))


@functools.cache
def _row(case: str, variant: str, mode: str, source: str, threads: int) -> tuple[CellId, Basis]:
    return CellId(case, variant, mode), (source, threads)


class SummaryCache:
    """With it, one more night costs one night's reading. Its loss or damage changes no result."""

    def __init__(self, folders: Sequence[Path]) -> None:
        name = digest(sorted(str(each.resolve()) for each in folders))
        self._path = root() / "dashboard" / f"{name}-{_CACHE_FORMAT}.sqlite"

    def load(self) -> dict[str, Packed]:
        try:
            with contextlib.closing(self._connect()) as database:
                return {row[0]: row[1:] for row in database.execute("SELECT * FROM summaries")}
        except (OSError, sqlite3.OperationalError):
            return {}
        except sqlite3.DatabaseError:
            with contextlib.suppress(OSError):
                self._path.unlink()
            return {}

    def update(self, added: Mapping[str, Packed], gone: set[str]) -> None:
        with (
            contextlib.suppress(OSError, sqlite3.Error),
            contextlib.closing(self._connect()) as database,
            database,
        ):
            database.executemany(
                "DELETE FROM summaries WHERE stamp = ?", [(each,) for each in gone]
            )
            rows = [(name, *packed) for name, packed in added.items()]
            database.executemany("REPLACE INTO summaries VALUES (?, ?, ?, ?)", rows)

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(self._path)
        database.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE}")
        return database


def stamp(path: Path) -> str:
    """A key that changes whenever the file does."""
    status = path.stat()
    return digest([os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
