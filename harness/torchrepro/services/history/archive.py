"""Everything in some results folders: runs, nightly reports, and the files that are damaged."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from torchrepro.model.cells.records import Cell, Expected, Header, Run
from torchrepro.model.changes.nights import JobReport, JobStatus
from torchrepro.model.changes.transitions import Behaviour
from torchrepro.model.errors import UserError
from torchrepro.services import advisory_files
from torchrepro.services.history import nights, store, summaries
from torchrepro.services.history.summaries import Packed, RunSummary

_FILES_FOR_A_WORKER = 100
_MOST_WORKERS = 8
_Seen = TypeVar("_Seen", Cell, Behaviour)


@dataclass(frozen=True)
class DamagedFile:
    path: Path
    cause: str
    header: Header | None = None

    @classmethod
    def of(cls, path: Path, error: Exception) -> DamagedFile:
        return cls(path, str(error).removeprefix(f"{path}: "), store.read_header(path))


@dataclass(frozen=True)
class Archive:
    runs: Sequence[RunSummary]
    """Oldest first, as are the reports."""
    reports: Sequence[JobReport] = ()
    damaged: Sequence[DamagedFile] = ()


def read(folders: Sequence[Path], *, all_published: bool = False) -> Archive:
    paths = sorted({path for folder in folders for path in _files(folder)})
    cache = summaries.SummaryCache(folders)
    runs, damaged = _runs([each for each in paths if each.name.endswith(store.SUFFIXES)], cache)
    reports = []
    for path in (each for each in paths if each.name.endswith(nights.SUFFIX)):
        try:
            store.parse_time((report := nights.read(path)).started)
            reports.append(report)
        except (UserError, ValueError) as error:
            damaged.append(DamagedFile.of(path, error))
    # A file may have been copied twice, once before its writer had finished.
    runs.sort(key=lambda run: (run.when, run.header.id, run.finished, len(run.behaviours)))
    reports.sort(
        key=lambda r: (store.parse_time(r.started), r.id, r.status is not JobStatus.STARTED)
    )
    reports = list({report.id: report for report in reports}.values())
    runs = list({(run.header.id, run.when): run for run in runs}.values())
    by_run = {report.run: report for report in reports}
    runs = [_as_known(run) if all_published or is_published(run.header) else run for run in runs]
    return Archive([_with_flakes(run, by_run.get(run.header.id)) for run in runs], reports, damaged)


def is_published(header: Header) -> bool:
    """The advisories come from such a run, so its failures are known, though new to it."""
    return header.id in advisory_files.bundled().runs


def as_published(run: Run) -> Run:
    """Any other run is returned as it is."""
    if not is_published(run.header):
        return run
    return dataclasses.replace(run, cells=tuple(map(_known_if_failed, run.cells)))


def _as_known(run: RunSummary) -> RunSummary:
    known = {seen: _known_if_failed(seen) for seen in set(run.behaviours)}
    return dataclasses.replace(run, behaviours=[known[seen] for seen in run.behaviours])


def _known_if_failed(seen: _Seen) -> _Seen:
    return dataclasses.replace(seen, expected=Expected.KNOWN if seen.outcome.failed else None)


def _with_flakes(run: RunSummary, report: JobReport | None) -> RunSummary:
    flaky = {finding.id for finding in report.findings if finding.flaky} if report else None
    if not flaky:
        return run
    behaviours = [
        dataclasses.replace(seen, flaky=True) if cell in flaky and seen.failure else seen
        for cell, seen in zip(run.layout.ids, run.behaviours, strict=True)
    ]
    return dataclasses.replace(run, behaviours=behaviours)


def _files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename}: cannot be read: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        wanted = [n for n in names if n.endswith((*store.SUFFIXES, nights.SUFFIX)) and n[0] != "."]
        paths = (Path(parent, name) for name in wanted)
        yield from (path for path in paths if path.is_file() or not path.exists())


def _runs(
    paths: list[Path], cache: summaries.SummaryCache
) -> tuple[list[RunSummary], list[DamagedFile]]:
    known = cache.load()
    runs, damaged, stamps, unread = [], [], {}, []
    for path in paths:
        with contextlib.suppress(OSError, LookupError, TypeError, ValueError, zlib.error):
            stamps[path] = summaries.stamp(path)
            runs.append(summaries.unpack(path, known[stamps[path]]))
            continue
        unread.append(path)
    added = {}
    for path, packed in zip(unread, _pack_all(unread), strict=True):
        if isinstance(packed, DamagedFile):
            damaged.append(packed)
            continue
        runs.append(summaries.unpack(path, packed))
        if path in stamps:
            added[stamps[path]] = packed
    cache.update(added, known.keys() - stamps.values())
    return runs, damaged


def _pack_all(paths: list[Path]) -> list[Packed | DamagedFile]:
    workers = min(len(paths) // _FILES_FOR_A_WORKER, os.cpu_count() or 1, _MOST_WORKERS)
    if workers < 2:
        return list(map(_pack, paths))
    with ProcessPoolExecutor(workers) as pool:
        return list(pool.map(_pack, paths, chunksize=16))


def _pack(path: Path) -> Packed | DamagedFile:
    try:
        return summaries.pack(path)
    except (UserError, ValueError) as error:
        return DamagedFile.of(path, error)
