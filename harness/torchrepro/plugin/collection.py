"""Case files and their cells as pytest nodes."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from torchrepro.model import text
from torchrepro.model.cells import cases, modes, signatures
from torchrepro.model.cells.cell_ids import CellId, Selector
from torchrepro.model.cells.records import Cell, Expected
from torchrepro.model.errors import UserError
from torchrepro.model.running import scheduling
from torchrepro.model.summaries import summary
from torchrepro.plugin import PASSED_OVER, PAYLOAD
from torchrepro.plugin.reporting import CellReport
from torchrepro.plugin.suite import Suite, SuiteItem
from torchrepro.services import case_files
from torchrepro.services.execution import machine, selection
from torchrepro.services.execution.runner import CaseFileError, Job
from torchrepro.shared.messages.outcomes import Outcome

_FILES_IN_FOLDER = pytest.StashKey[list[Path]]()


def files_of_targets(session: pytest.Session) -> Iterator[CaseFile]:
    """What `torchrepro run` collects, in place of pytest's walk of its arguments."""
    config = session.config
    selectors: dict[Path, list[Selector | None]] = {}
    for target in Suite.of(config).targets:
        files = target.files()
        for path in files:
            selectors.setdefault(path, []).append(target.selector)
        others = [each for each in case_files.candidates(target.path) if each not in files]
        config.stash.setdefault(PASSED_OVER, []).extend(others)
    for path, chosen in selectors.items():
        file = CaseFile.from_parent(session, path=path, selectors=chosen)
        file.extra_keyword_matches.update(path.parent.relative_to(config.rootpath).parts)
        yield file


class CaseFile(pytest.File):
    def __init__(
        self,
        *,
        parent: pytest.Collector,
        selectors: Sequence[Selector | None] = (None,),
        **rest: Any,
    ) -> None:
        """A selector that is None chooses every cell."""
        super().__init__(parent=parent, **rest)
        self._selectors = selectors
        self._neighbours = parent.stash.setdefault(_FILES_IN_FOLDER, [])
        self._neighbours.append(self.path)

    def collect(self) -> Iterator[pytest.Item]:
        suite = Suite.of(self.config)
        if suite.problem is None:
            try:
                yield from list(self._cells(suite))
                return
            except CaseFileError as error:
                message = str(error)
            except UserError as error:
                suite.problem, message = error, str(error)
        else:
            message = str(suite.problem)
        # The item takes the name that was asked for, or pytest would also report "not found".
        asked = [each.partition("::") for each in self.config.args]
        names = [name for path, _, name in asked if name and Path(path).name == self.path.name]
        for name in names or ["load"]:
            yield BrokenItem.from_parent(self, name=name, message=message)

    def _cells(self, suite: Suite) -> Iterator[pytest.Item]:
        # A damaged file of either kind stops the run here, before any cell.
        suite.expectations(self.path.parent)
        suite.advisory(self.path, self.path.stem)
        self._list_a_share_of_the_folder(suite)
        for case in selection.cases_in(suite.runner, self.path):
            for variant in case.variants:
                for mode in suite.modes_of(variant):
                    job = Job(case, variant, mode)
                    if any(each is None or each.matches(job.id) for each in self._selectors):
                        yield CellItem.from_parent(self, name=job.id.test_name, job=job)

    def _list_a_share_of_the_folder(self, suite: Suite) -> None:
        """Every worker needs every listing, so each makes a share and reads the others' answers."""
        worker = getattr(self.config, "workerinput", None)
        if worker and not suite.is_named(self):
            number = int("".join(filter(str.isdigit, worker["workerid"])) or 0)
            for path in self._neighbours[number :: worker["workercount"]]:
                with contextlib.suppress(UserError):  # That file's own collector reports it.
                    suite.runner.cases(path)
            self._neighbours.clear()


class CellFailed(Exception):
    pass


class CaseItem(SuiteItem):
    """The work is done in `setup`, where pytest counts an inconclusive cell as an error."""

    def __init__(self, *, name: str, parent: CaseFile, case: str, **rest: Any) -> None:
        # Without its own node id, a name with brackets never matches under --lf.
        super().__init__(name=name, parent=parent, nodeid=f"{parent.nodeid}::{name}", **rest)
        self.case = case
        self.suite = Suite.of(self.config)
        self.suite.items.append(self)
        self._cell: Cell | None = None
        self._is_kept = False
        if getattr(self.config.option, "benchmark_only", False):
            self.fixturenames = ["benchmark"]  # That option skips items without this fixture.

    def observe(self) -> Cell:
        raise NotImplementedError

    def setup(self) -> None:
        cell = dataclasses.replace(self.observe(), case=self.case)
        self._cell = cell = self.suite.weigh(cell, self.path)
        if cell.is_in_doubt:
            raise CellFailed
        if cell.outcome is Outcome.SKIP:
            raise pytest.skip.Exception(text.printable(cell.message or ""), _use_item_location=True)

    def runtest(self) -> None:
        assert self._cell is not None
        if self._cell.expected is Expected.KNOWN:
            headline = signatures.headline(self._cell.outcome.value, self._cell.signature)
            pytest.xfail(text.printable(f"known {headline}"))
        if self._cell.outcome.failed:
            raise CellFailed

    def complete_report(self, report: pytest.TestReport) -> None:
        """Put the cell on the one report that ends it, for the run's reporter."""
        cell = self._cell
        if cell is None or (report.when == "setup" and report.passed):
            return
        self._cell = None
        stack, again = self.suite.runner.stack, self.suite.rerun_command(self)
        is_named, share = self.suite.is_named(self), self.suite.share_of_the_run(self)
        done = CellReport(cell, stack, again, self.order, is_named, self._is_kept, share)
        setattr(report, PAYLOAD, done.dumps())
        if report.failed:
            report.longrepr = summary.failure(cell, stack, again)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        return "" if excinfo.errisinstance(CellFailed) else super().repr_failure(excinfo, style)


class CellItem(CaseItem):
    def __init__(self, *, job: Job, **rest: Any) -> None:
        super().__init__(case=job.case.name, **rest)
        self.job = job
        self.mode = job.mode
        self.seconds = self.suite.seconds(job)
        self.sort_key = scheduling.sort_key(job.case, job.variant, job.mode, self.seconds)
        self.on_request = cases.on_request(job.variant, job.mode.device)
        markers = [job.mode.device, job.case.family, *self.on_request]
        markers += ["cudnn"] if job.mode.cudnn else []
        markers += [modes.COMPILE] if job.mode.compiled else []
        for name in filter(None, markers):
            self.suite.mark(self, name)

    @property
    def cell_id(self) -> CellId:
        return self.job.id._replace(case=self.case)

    def observe(self) -> Cell:
        if kept := self.suite.earlier.standing(self.cell_id, self.job.case):
            self._is_kept = True
            return kept
        try:
            cell = self.suite.run(self.job, self.cell_id, self.path)
        except (UserError, OSError) as error:  # The locks' folder has turned read-only, say.
            message = machine.redactor().text(str(error))
            return Cell(*self.job.id, Outcome.INCONCLUSIVE, message=message)
        if output := self.suite.runner.output.strip():
            self.add_report_section(
                "setup" if cell.is_in_doubt or not cell.outcome.ran else "call",
                "output",
                text.printable(output),
            )
        return cell

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.job.case.line - 1, self.name


class BrokenItem(CaseItem):
    """An item that stands for a file that does not load, so that the other files still run."""

    def __init__(self, *, message: str, parent: CaseFile, **rest: Any) -> None:
        super().__init__(case=parent.path.stem.removeprefix("case_"), parent=parent, **rest)
        self._message = message

    def observe(self) -> Cell:
        return selection.not_loaded(self.path, self.suite.modes[0], self._message)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.path.name}::{self.name}"
