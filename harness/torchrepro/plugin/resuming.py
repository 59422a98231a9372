"""A run's header, and what a resumed run takes over from the run that it continues."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path, PurePath

import pytest

from torchrepro.model import environments
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Cell, Header, by_id
from torchrepro.model.known import expectations
from torchrepro.model.running import resuming
from torchrepro.plugin import benchmarks
from torchrepro.services import catalog, imported_files
from torchrepro.services.case_files import candidates
from torchrepro.services.execution.runner import CaseFileError, Runner
from torchrepro.services.history import resumed, store
from torchrepro.shared.messages.case_info import CaseInfo
from torchrepro.shared.messages.stacks import Stack


def new_header(config: pytest.Config, stack: Stack) -> Header:
    option = config.option
    environment = option.repro_env and environments.name_of(option.repro_env)
    header = store.new_header(stack, environment=environment, seed=option.repro_seed or 0)
    # A scheduler names the run, so that it can find the file even if the job is killed.
    chosen = os.environ.get("TORCHREPRO_RUN_ID", "")
    name = chosen if re.fullmatch(r"[\w-]+", chosen) else header.id
    return dataclasses.replace(header, id=name, timed=benchmarks.is_timed(config))


def writer(config: pytest.Config, folder: Path, stack: Stack) -> store.RunWriter:
    header = new_header(config, stack)
    path = resumed.find(folder, header) if config.option.repro_resume else None
    if path is None:
        return store.RunWriter(folder, header)
    return resumed.ResumedWriter(path, store.read_run(path))


def is_outdated(cell: Cell, path: Path) -> bool:
    """Whether its case's file, or one that this imported, has changed."""
    is_same = cell.source_hash == catalog.source_hash(path)
    return not (is_same and imported_files.are_unchanged(cell.imports_hash, str(path)))


class EarlierCells:
    """The cells of the run that is being continued, as they were seen. Without one, it is empty."""

    def __init__(self, config: pytest.Config, folder: Path, runner: Runner) -> None:
        self._runner = runner
        self._here = config.invocation_params.dir
        path = config.option.repro_resume and resumed.find(folder, new_header(config, runner.stack))
        cells = store.read_run(path).cells if path else ()
        self._cells = by_id(map(expectations.unweighed, cells))

    def standing(self, cell: CellId, case: CaseInfo) -> Cell | None:
        found = self._cells.get(cell)
        if found is None or not resuming.stands(found, case):
            return None
        return found if imported_files.are_unchanged(found.imports_hash, case.path) else None

    def others(
        self, selected: Collection[CellId], collected: Collection[Path]
    ) -> Iterator[tuple[Cell, Path]]:
        """The cells that are not selected now and whose cases still exist, each with its file."""
        by_file = defaultdict(list)
        for cell in self._cells.values():
            if cell.file and cell.id not in selected:
                by_file[cell.file].append(cell)
        for file, cells in by_file.items():
            path = self._locate(PurePath(file), collected)
            if path is None:
                continue
            try:
                cases = self._runner.cases(path)
                yield from ((cell, path) for cell in cells if resuming.is_among(cell, cases))
            except CaseFileError:  # A slip in a file must not cost its cells.
                yield from ((cell, path) for cell in cells)

    def _locate(self, file: PurePath, collected: Collection[Path]) -> Path | None:
        """A record holds only the last two parts of its file's path."""
        folders = [*dict.fromkeys(each.parent for each in collected), self._here]
        near = [folder.parent / file for folder in folders]
        for path in (*near, catalog.shipped("cases") / file, self._here / file):
            if path.is_file():
                return path
        return self._under_here.get(file.parts)

    @functools.cached_property
    def _under_here(self) -> dict[tuple[str, ...], Path]:
        return {path.parts[-2:]: path for path in candidates(self._here)}
