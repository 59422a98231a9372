"""Everything in some results folders: runs, nightly reports, and the files that are damaged."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from torchrepro.features.dashboard import cache, digests
from torchrepro.features.dashboard.digests import Digest, Packed
from torchrepro.model.errors import UserError
from torchrepro.model.nights import Report, Status
from torchrepro.model.records import Header
from torchrepro.services.history import nights

_FILES_FOR_A_WORKER = 100
_MOST_WORKERS = 8


@dataclass(frozen=True)
class Damage:
    path: Path
    cause: str
    header: Header | None = None

    @classmethod
    def of(cls, path: Path, error: Exception) -> Damage:
        return cls(path, str(error).removeprefix(f"{path}: "), digests.header_of(path))


@dataclass(frozen=True)
class Archive:
    runs: Sequence[Digest]
    """Oldest first, as are the reports."""
    reports: Sequence[Report] = ()
    damaged: Sequence[Damage] = ()


def read(folders: Sequence[Path]) -> Archive:
    paths = sorted({path for folder in folders for path in _files(folder)})
    runs, damaged = _runs([each for each in paths if each.suffix == ".jsonl"], cache.Cache(folders))
    reports = []
    for path in (each for each in paths if each.name.endswith(nights.SUFFIX)):
        try:
            digests.moment((report := nights.read(path)).started)
            reports.append(report)
        except (UserError, ValueError) as error:
            damaged.append(Damage.of(path, error))
    # A file may have been copied twice, once before its writer had finished.
    runs.sort(key=lambda run: (run.when, run.header.id, run.finished, len(run.sights)))
    reports.sort(key=lambda r: (digests.moment(r.started), r.id, r.status is not Status.STARTED))
    return Archive(
        list({(run.header.id, run.when): run for run in runs}.values()),
        list({report.id: report for report in reports}.values()),
        damaged,
    )


def _files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename}: cannot be read: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        wanted = [n for n in names if n.endswith((".jsonl", nights.SUFFIX)) and n[0] != "."]
        paths = (Path(parent, name) for name in wanted)
        yield from (path for path in paths if path.is_file() or not path.exists())


def _runs(paths: list[Path], kept: cache.Cache) -> tuple[list[Digest], list[Damage]]:
    known = kept.load()
    runs, damaged, stamps, unread = [], [], {}, []
    for path in paths:
        with contextlib.suppress(OSError, LookupError, TypeError, ValueError, zlib.error):
            stamps[path] = cache.stamp(path)
            runs.append(digests.unpack(path, known[stamps[path]]))
            continue
        unread.append(path)
    added = {}
    for path, packed in zip(unread, _pack_all(unread), strict=True):
        if isinstance(packed, Damage):
            damaged.append(packed)
            continue
        runs.append(digests.unpack(path, packed))
        if path in stamps:
            added[stamps[path]] = packed
    kept.update(added, known.keys() - stamps.values())
    return runs, damaged


def _pack_all(paths: list[Path]) -> list[Packed | Damage]:
    workers = min(len(paths) // _FILES_FOR_A_WORKER, os.cpu_count() or 1, _MOST_WORKERS)
    if workers < 2:
        return list(map(_pack, paths))
    with ProcessPoolExecutor(workers) as pool:
        return list(pool.map(_pack, paths, chunksize=16))


def _pack(path: Path) -> Packed | Damage:
    try:
        return digests.pack(path)
    except UserError as error:
        return Damage.of(path, error)
