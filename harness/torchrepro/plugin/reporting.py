"""The controller's side of a run: the results file, the closing summary and the exit status."""

from __future__ import annotations

import contextlib
import json
import shlex
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pytest

from torchrepro.model import text
from torchrepro.model.cells.cases import ON_REQUEST
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Cell, Expected, exit_status
from torchrepro.model.errors import Exit, UserError
from torchrepro.model.summaries import closing, summary
from torchrepro.plugin import PAYLOAD, benchmarks, resuming
from torchrepro.plugin.progress import Progress
from torchrepro.services.history import resumed, store
from torchrepro.services.history.attempts import Attempt
from torchrepro.shared.codec import decode, encode
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Stack

_NAME = "torchrepro-reporter"
M = TypeVar("M", bound="_Message")


class _Message:
    """A record that travels from an xdist worker as JSON."""

    def dumps(self) -> str:
        return json.dumps(encode(self))

    @classmethod
    def loads(cls: type[M], data: str) -> M:
        return decode(cls, json.loads(data))


@dataclass(frozen=True)
class Plan(_Message):
    """What collection found: how many cells will run, or the problem that stops them all."""

    cells: int
    left_out: Mapping[str, int]
    passed_over: tuple[str, ...] = ()
    """The files named `case_*.py` that declare no case."""
    problem: str | None = None
    status: int = Exit.USAGE
    carried: tuple[Cell, ...] = ()
    """The cells of a resumed run that are not selected this time."""
    outdated: int = 0
    """How many of those are of cases that have changed since."""


@dataclass(frozen=True)
class CellReport(_Message):
    cell: Cell
    stack: Stack
    again: str
    order: int
    is_named: bool
    is_kept: bool = False
    """Whether it comes from the run that is being resumed."""
    share: float = 0.0
    """Its expected part of the whole run's time."""


def results_folder(config: pytest.Config) -> Path:
    given = config.getoption("repro_results")
    return config.invocation_params.dir / given if given else config.rootpath / "results"


def shown_path(config: pytest.Config, path: Path) -> str:
    here = config.invocation_params.dir
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def record_failed_start(config: pytest.Config, why: str) -> None:
    if not config.option.collectonly:
        _attempt(config).record_failure(why)


def resume_alone(config: pytest.Config) -> None:
    held = contextlib.ExitStack()
    config.add_cleanup(held.close)
    try:
        held.enter_context(resumed.alone(_attempt(config)))
    except UserError as error:
        raise pytest.UsageError(str(error)) from None


def _attempt(config: pytest.Config) -> Attempt:
    return Attempt(results_folder(config), config.option.repro_env, config.option.repro_python)


class RunReporter:
    @classmethod
    def of(cls, config: pytest.Config) -> RunReporter:
        reporter = config.pluginmanager.get_plugin(_NAME)
        if not isinstance(reporter, cls):
            config.pluginmanager.register(reporter := cls(config), _NAME)
        return reporter

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_cli = bool(config.getoption("repro_cli_session"))
        self._plan: Plan | None = None
        self._problem: tuple[str, Exit] | None = None
        self._writer: store.RunWriter | None = None
        self._stack: Stack | None = None
        self._rows: list[tuple[int, Cell]] = []
        self._failures: list[tuple[pytest.TestReport, CellReport]] = []
        self._named_known: set[CellId] = set()
        self._complete = False
        self._kept = 0
        self._dropped = 0
        self._progress = Progress(config)

    def expect(self, plan: Plan) -> None:
        self._plan = plan
        if plan.problem:
            self._problem = (plan.problem, Exit(plan.status))
            record_failed_start(self._config, plan.problem)

    def add(self, report: pytest.TestReport) -> None:
        done = CellReport.loads(vars(report).pop(PAYLOAD))
        if self._writer is None:
            self._writer = resuming.writer(self._config, results_folder(self._config), done.stack)
            _attempt(self._config).forget_failure()
        self._writer.add(done.cell)
        self._stack = done.stack
        self._kept += done.is_kept
        self._rows.append((done.order, summary.abridged(done.cell)))
        if done.is_named and done.cell.expected is Expected.KNOWN:
            self._named_known.add(done.cell.id)
        if report.failed:
            self._failures.append((report, done))
        self._progress.add(done.share, is_kept=done.is_kept)
        benchmarks.add(self._config, report.nodeid, done.cell)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._rows.sort(key=lambda row: row[0])
        self._complete = self._plan is not None and len(self._rows) >= self._plan.cells
        if isinstance(self._writer, resumed.ResumedWriter) and self._plan:
            self._carry(self._writer, self._plan)
        if self._writer is not None:
            if self._complete:
                self._writer.end()
            try:
                self._writer.rescue()
            except UserError as error:
                self._problem = (str(error), error.status)
        self._add_passing_modes_to_failures()
        status = self._exit_status(session.exitstatus)
        if status is not None:
            session.exitstatus = status

    def _carry(self, writer: resumed.ResumedWriter, plan: Plan) -> None:
        for cell in plan.carried:
            writer.add(cell)
            self._rows.append((len(self._rows), summary.abridged(cell)))
        self._kept += len(plan.carried)
        if self._complete:
            self._dropped = writer.keep_only({cell.id for _, cell in self._rows})

    def _resumed(self) -> list[str]:
        if not isinstance(self._writer, resumed.ResumedWriter):
            is_new = self._writer is not None and self._config.option.repro_resume
            return (
                ["not resumed: no earlier run had this stack and these options"] if is_new else []
            )
        counts = {
            "dropped, since their cases are gone": self._dropped,
            "of cases that have changed, and not selected": self._plan and self._plan.outdated,
        }
        rest = "".join(f"; {count:,} {words}" for words, count in counts.items() if count)
        run = len(self._rows) - self._kept
        return [f"resumed: {text.counted(run, 'cell')} run, {self._kept:,} kept{rest}"]

    def _exit_status(self, pytest_status: int) -> int | None:
        if self._problem:
            status = self._problem[1]
            return (
                pytest.ExitCode.USAGE_ERROR if status is Exit.USAGE and not self._is_cli else status
            )
        if not self._is_cli:
            return None
        if pytest_status == pytest.ExitCode.USAGE_ERROR:
            return Exit.USAGE
        status = exit_status((cell for _, cell in self._rows), complete=self._complete)
        stopped_by_x = status is Exit.FAILED and self._config.getoption("maxfail")
        return (
            Exit.INTERRUPTED
            if pytest_status == pytest.ExitCode.INTERRUPTED and not stopped_by_x
            else status
        )

    def _add_passing_modes_to_failures(self) -> None:
        passes: dict[tuple[str, str], list[str]] = {}
        for _, cell in self._rows:
            if cell.outcome is Outcome.PASS:
                passes.setdefault((cell.case, cell.variant), []).append(cell.mode)
        for report, each in self._failures:
            passing = passes.get((each.cell.case, each.cell.variant), [])
            report.longrepr = summary.failure(each.cell, each.stack, each.again, passing)

    # As the outermost wrapper, it writes after pytest's own list of failures.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        benchmarks.hide_unless_asked(self._config)
        try:
            yield
        finally:
            for title, lines in (("every cell", self._table()), ("torchrepro", self._summary())):
                if lines:
                    terminalreporter.section(title)
                    terminalreporter.write_line("\n".join(lines))

    def _table(self) -> list[str]:
        if self._config.get_verbosity() <= 0:
            return []
        cells = [cell for _, cell in self._rows]
        messages = summary.messages(each for each in cells if each.id in self._named_known)
        known = [f"known: {each}" for each in summary.known_faults(cells)]
        return [*summary.matrix(cells), *summary.remarks(cells), *known, *messages]

    def _summary(self) -> list[str]:
        footer = self._left_out() + self._resumed()
        if self._writer is not None:
            path = shown_path(self._config, self._writer.path)
            footer.append(f"results: {path}" + ("" if self._complete else " (cut short)"))
            footer.append(self._where_the_table_is())
        if self._problem:
            footer.append(f"error: {self._problem[0]}")
        elif self._is_cli and self._plan and not self._plan.cells and not self._rows:
            footer.append("no cell was selected, so nothing was checked")
        if self._stack is None:
            return [text.printable(line) for line in footer]
        cells, strict = [cell for _, cell in self._rows], self._config.option.repro_strict
        return closing.lines(
            self._stack, cells, named=self._named_known, footer=footer, strict=strict
        )

    def _left_out(self) -> list[str]:
        lines = []
        if self._plan and self._plan.left_out:
            counts = sorted(self._plan.left_out.items())
            parts = [f"{text.counted(count, 'cell')} {ON_REQUEST[why]}" for why, count in counts]
            flag = "--all" if self._is_cli else "--repro-all"
            lines.append(f"left out: {', '.join(parts)}; {flag} runs them")
        if self._plan and (files := self._plan.passed_over):
            names = ", ".join(files[:3]) + (", ..." if len(files) > 3 else "")
            lines.append(f"left out: {text.counted(len(files), 'file')} with no @case: {names}")
        return lines

    def _where_the_table_is(self) -> str:
        if self._config.get_verbosity() > 0:
            return "the full table is above"
        folder = shown_path(self._config, results_folder(self._config))
        site = shlex.join(["torchrepro", "dashboard", "--results", folder])
        return f"the full table: add -v, or see this run's with `{site}`"
