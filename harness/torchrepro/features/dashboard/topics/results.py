"""A cell's newest result on one stack, its case's source, and how to see it again."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchrepro.features.dashboard import names
from torchrepro.features.dashboard.history.overview import Overview, StackStatus
from torchrepro.features.dashboard.history.states import CellState
from torchrepro.model.advisories.records import release
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Cell, by_id
from torchrepro.model.changes.nights import ChangedCell
from torchrepro.model.errors import UserError
from torchrepro.services import case_files, catalog, files
from torchrepro.services.execution import machine
from torchrepro.services.history import store
from torchrepro.services.history.archive import DamagedFile
from torchrepro.services.history.summaries import RunSummary
from torchrepro.shared.messages.case_info import CaseInfo

_MOST_BYTES = 256 << 10
_UNPINNED = (None, "current", "torch-latest")
_ONLY_AVX2 = "ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2"


@dataclass(frozen=True)
class CaseSource:
    code: str
    hash: str
    bundled: bool
    path: str | None
    """From the working folder, if it lies there."""
    case: CaseInfo


class Library:
    """Only bundled and named files: a results file cannot make the site publish another."""

    def __init__(self, words: Sequence[str] = ()) -> None:
        self.bundled = catalog.bundled()
        named = [path for each in catalog.resolve(words) for path in each.files()] if words else []
        self._paths = {"/".join(p.parts[-2:]): p for p in [*self.bundled.values(), *named]}

    def find(self, case: str, file: str | None) -> CaseSource | None:
        path = self._paths.get(file or "")
        return self.read(case, path) if path else None

    def read(self, case: str, path: Path) -> CaseSource | None:
        try:
            if path.stat().st_size > _MOST_BYTES:
                return None
            code = machine.redactor().source(files.read_source(path))
            digest = catalog.source_hash(path)
        except (OSError, UserError):
            return None
        name = case.rpartition("/")[2]
        near = str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else None
        is_bundled = self.bundled.get(name) == path
        return CaseSource(code, digest, is_bundled, near, case_files.as_written(path, name, code))


@dataclass(frozen=True)
class CellResult:
    status: StackStatus
    cell: Cell
    state: CellState
    at: int

    @property
    def run(self) -> RunSummary:
        return self.status.history.runs[self.at]

    @property
    def anchor(self) -> str:
        return anchor(self.status, self.cell.id)

    @property
    def finding(self) -> ChangedCell | None:
        """What the nightly learnt when this failure was new."""
        if not self.cell.outcome.failed:
            return None
        wanted = (self.cell.id, self.cell.signature)
        reports = reversed(list(self.status.history.reports.values()))
        found = (
            each for r in reports for each in r.findings if (each.id, each.signature) == wanted
        )
        return next(found, None)

    @property
    def needs(self) -> str:
        return self.run.header.stack.brief(self.cell.device)

    @property
    def variables(self) -> str:
        """They make a processor with AVX-512 choose the kernels that one with AVX2 chose."""
        is_narrow = self.cell.device == "cpu" and self.run.header.stack.cpu_isa == "AVX2"
        return _ONLY_AVX2 if is_narrow and self.cell.outcome.failed else ""

    def command(self, source: CaseSource | None) -> str:
        """It is strict, since a known failure would otherwise exit 0."""
        cell, header = self.cell, self.run.header
        target, environment = cell.id.test_name, header.environment
        is_bundled = bool(source and source.bundled)
        if cell.file and not is_bundled:
            target = f"{(source and source.path) or cell.file}::{target}"
        # A user's own case may need packages that only the user's own interpreter has.
        version = release(header.stack.torch)
        if is_bundled and environment in _UNPINNED and version.major and not version.is_prerelease:
            environment = f"torch-{version}"
        words = ["torchrepro", "run", f"./{target}" if target.startswith("-") else target]
        words += [f"--env={environment}"] if environment else []
        words += [f"--seed={header.seed}"] if header.seed else []
        words += ["--strict"] if cell.outcome.failed else []
        return shlex.join(map(names.shown, words))


def anchor(status: StackStatus, cell: CellId) -> str:
    return f"{status.slug}.{names.slug(cell.variant)}.{names.slug(cell.mode)}"


def read(overview: Overview) -> tuple[list[CellResult], list[DamagedFile]]:
    """A summary passes over most fields, so damage in them comes to light only here."""
    results, damaged = [], []
    for status in overview.stacks:
        wanted = defaultdict(list)
        for cell, each in status.cells.items():
            if each.at is not None:
                wanted[each.at].append((cell, each.state))
        for at, members in wanted.items():
            path = status.history.runs[at].path
            try:
                cells = by_id(store.read_run(path).cells)
                results += [CellResult(status, cells[cell], state, at) for cell, state in members]
            except UserError as error:
                damaged.append(DamagedFile.of(path, error))
            except KeyError:
                damaged.append(DamagedFile.of(path, UserError("it changed while it was read")))
    return results, damaged
