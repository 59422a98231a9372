"""One pytest process's share of a run: its options, its runner, and which cells it keeps."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import secrets
import shlex
import sys
import threading
from collections import Counter
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from torchrepro.model.advisories import weighing
from torchrepro.model.advisories.records import Advisory
from torchrepro.model.cells import cases, modes
from torchrepro.model.cells.cell_ids import CellId, Selector
from torchrepro.model.cells.records import Cell
from torchrepro.model.errors import UserError
from torchrepro.model.known.expectations import Expectation
from torchrepro.model.running import run_options, scheduling, sharing
from torchrepro.plugin import PASSED_OVER, PAYLOAD, benchmarks
from torchrepro.plugin.reporting import Plan, RunReporter, results_folder, shown_path
from torchrepro.plugin.resuming import EarlierCells, is_outdated
from torchrepro.services import advisory_files, catalog, files, locks, stack_names
from torchrepro.services.case_files import is_helper
from torchrepro.services.execution.runner import Job, Runner, Settings
from torchrepro.services.history import store
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.stack_names import StackName
from torchrepro.shared.messages.case_info import VariantInfo
from torchrepro.shared.messages.stacks import Mode

_NAME = "torchrepro-suite"
_MARKERS = {
    **{name: f"{meaning}; runs only on request" for name, meaning in cases.ON_REQUEST.items()},
    modes.COMPILE: "a cell in a compile mode",
    "cpu": "a cell in a CPU mode",
    "cuda": "a cell in a CUDA mode",
    "cudnn": "a cell in a mode that allows cuDNN",
}


def interpreter(config: pytest.Config) -> Interpreter:
    """The interpreter that the options name, built first if need be."""
    option = config.option
    if option.repro_python and option.repro_env:
        raise UserError("give --repro-python or --repro-env, not both")
    name = StackName(option.repro_python, option.repro_env or None)
    return stack_names.interpreter(name, lambda line: print(line, file=sys.stderr))


def start_server_early(config: pytest.Config) -> None:
    """In xdist's controller: torch is imported while the workers start, and not after them."""
    option = config.option
    if hasattr(config, "workerinput") or not getattr(option, "numprocesses", None):
        return
    option.testrunuid = option.testrunuid or secrets.token_hex(8)

    def start() -> None:
        with contextlib.suppress(UserError):  # The workers meet it too, and it is reported once.
            runner = Runner(interpreter(config), session=_session(config, option.testrunuid))
            config.add_cleanup(runner.close)
            runner.machine  # noqa: B018

    if not option.repro_env:
        threading.Thread(target=start, daemon=True).start()


def _session(config: pytest.Config, of_xdist: str | None) -> str | None:
    return config.option.repro_cli_session or os.environ.get("TORCHREPRO_SESSION") or of_xdist


class SuiteItem(pytest.Item):
    """What the suite needs of an item in order to name, order and deselect it."""

    case: str
    order = 0
    """Its position in collection, which the closing table follows."""
    sort_key = 0.0
    """Its position in a parallel run."""
    seconds = 0.0
    """About how long it will take."""
    mode: Mode | None = None
    on_request: tuple[str, ...] = ()

    @property
    def cell_id(self) -> CellId | None:
        return None

    def complete_report(self, report: pytest.TestReport) -> None:
        raise NotImplementedError


def _rearrange(items: list[pytest.Item], cells: Sequence[SuiteItem]) -> None:
    """Cells change places among themselves; a project's other tests keep theirs."""
    moving, ordered = set(cells), iter(cells)
    items[:] = [next(ordered) if each in moving else each for each in items]


class Suite:
    @classmethod
    def of(cls, config: pytest.Config) -> Suite:
        suite = config.pluginmanager.get_plugin(_NAME)
        if not isinstance(suite, cls):
            config.pluginmanager.register(suite := cls(config), _NAME)
        return suite

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.targets = [catalog.Target.loads(each) for each in config.option.repro_cli_target]
        self.items: list[SuiteItem] = []
        self.problem: UserError | None = None
        """What stops the whole run. It is said once, by the run's reporter."""
        self._seconds = 0.0
        self._markers: set[str] = set()
        self._known: dict[Path, tuple[Expectation, ...]] = {}
        try:
            self._prepare()
        except UserError as error:
            self.problem = error

    def _prepare(self) -> None:
        config, option = self.config, self.config.option
        selectors = [*map(Selector.parse, config.args), *(each.selector for each in self.targets)]
        named_modes = [each.mode for each in selectors if each and each.mode]
        self._mode_names = [*(option.repro_mode or modes.DEVICES), *named_modes]
        self.modes = modes.select(self._mode_names)
        """Those of every case. A compiled case may have more."""
        settings = self._settings()
        if not option.repro_strict:
            self._known_everywhere = catalog.expectations_in(config.invocation_params.dir)
            for path in option.repro_expectations:
                self._known_everywhere += catalog.read_expectations(Path(path))
        if not option.collectonly:
            store.ensure_writable(results_folder(config))
            locks.ensure_writable()
        session = _session(config, getattr(config, "workerinput", {}).get("testrunuid"))
        self.runner = Runner(interpreter(config), settings, session)
        config.add_cleanup(self.runner.close)
        machine = self.runner.machine
        self.earlier = EarlierCells(config, results_folder(config), self.runner)
        by_name = bool(option.repro_mode) or any(modes.device_of(m) == "cuda" for m in named_modes)
        machine.check_gpu(self.modes, option.repro_require_cuda, by_name=by_name)

    def modes_of(self, variant: VariantInfo) -> tuple[Mode, ...]:
        return modes.select(self._mode_names, compiled=variant.compiled)

    def _settings(self) -> Settings:
        option = self.config.option
        for name in ("isolate", "fresh"):
            if option.repro_share and getattr(option, f"repro_{name}"):
                prefix = "--" if option.repro_cli_session else "--repro-"
                raise UserError(f"give {prefix}share or {prefix}{name}, not both")
        settings = Settings.of_options(option, "repro_")
        return dataclasses.replace(settings, timed=benchmarks.is_timed(self.config))

    def expectations(self, folder: Path) -> tuple[Expectation, ...]:
        if self.config.option.repro_strict:
            return ()
        if folder not in self._known:
            self._known[folder] = catalog.expectations_in(folder) + self._known_everywhere
        return self._known[folder]

    def advisory(self, path: Path, case: str) -> Advisory | None:
        return None if self.config.option.repro_strict else advisory_files.of_case(path, case)

    def weigh(self, cell: Cell, path: Path) -> Cell:
        known, advisory = self.expectations(path.parent), self.advisory(path, cell.id.function)
        return weighing.weigh(cell, self.runner.stack, advisory, known)

    def run(self, job: Job, cell_id: CellId, path: Path) -> Cell:
        """In a shared process, if the options and the cell allow that."""
        option, runner = self.config.option, self.runner
        # A new or edited case may read any file, so its right values may have changed unseen.
        is_bundled = advisory_files.is_bundled(path)
        is_as_shipped = is_bundled and job.case.source_hash in catalog.durations()
        job = dataclasses.replace(job, keeps_verdict=is_as_shipped)
        if option.repro_isolate or not (option.repro_share or is_bundled):
            return runner.run(job)
        advisory, expected = self.advisory(path, job.case.name), self.expectations(path.parent)
        known = weighing.known_failures(cell_id, runner.stack, advisory, expected)
        code = files.read_source(path)
        if not sharing.may_share(job.variant, job.mode, code, known):
            return runner.run(job)

        def is_surprise(cell: Cell) -> bool:
            labelled = dataclasses.replace(cell, case=cell_id.case)
            return sharing.is_surprise(self.weigh(labelled, path), known)

        return runner.run_shared(job, is_surprise)

    def seconds(self, job: Job) -> float:
        if self.runner.machine.obstacle(job.variant, job.mode):
            return 0.0
        durations = catalog.durations().get(job.case.source_hash, {})
        workers = getattr(self.config, "workerinput", {}).get("workercount", 1)
        return scheduling.seconds(job.id, job.variant, job.mode, durations, workers)

    def share_of_the_run(self, item: SuiteItem) -> float:
        return item.seconds / self._seconds if self._seconds else 0.0

    def is_named(self, node: pytest.Item | pytest.File) -> bool:
        """Whether the command line named its file, rather than a folder."""
        return node.session.isinitpath(node.path) or any(t.path == node.path for t in self.targets)

    def mark(self, item: pytest.Item, name: str) -> None:
        if name not in self._markers:
            self._markers.add(name)
            meaning = _MARKERS.get(name, "a family of operators")
            self.config.addinivalue_line("markers", f"{name}: {meaning}")
        item.add_marker(name)

    def rerun_command(self, item: SuiteItem) -> str:
        """The command that runs this one cell."""
        option, path = self.config.option, shown_path(self.config, item.path)
        target = f"{path}::{item.name}"
        if option.repro_cli_session or "[" in path:  # pytest refuses a path with brackets.
            bundled = item.path.is_relative_to(catalog.shipped("cases"))
            words, prefix = ["torchrepro", "run", item.name if bundled else target], "--"
        else:
            words, prefix = ["pytest", target], "--repro-"
            words += [f"--repro-script={path}"] if option.repro_script else []
        for name, described in run_options.RUN_OPTIONS.items():
            if described.shapes_cell:
                words += run_options.words(prefix + name, getattr(option, f"repro_{name}") or None)
        return shlex.join(words)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        labels = cases.labels(list({(str(each.path), each.case): None for each in self.items}))
        for order, item in enumerate(self.items):
            item.case, item.order = labels[str(item.path), item.case], order
        if hasattr(self.config, "workerinput"):
            cells = [each for each in items if isinstance(each, SuiteItem)]
            _rearrange(items, sorted(cells, key=lambda each: each.sort_key))
        yield
        mine = set(self.items).intersection(items)
        reasons = {item: why for item in mine if (why := self._not_requested(item))}
        if reasons:
            self.config.hook.pytest_deselected(items=list(reasons))
        items[:] = [] if self.problem else [each for each in items if each not in reasons]
        selected = mine - reasons.keys()
        self._seconds = sum(each.seconds for each in selected)
        if worker := getattr(self.config, "workerinput", None):
            cells = [each for each in items if isinstance(each, SuiteItem) and each.seconds]
            _rearrange(items, scheduling.dealt(cells, worker["workercount"]))
        self._announce(selected, Counter(reasons.values()))

    def _not_requested(self, item: SuiteItem) -> str | None:
        option = self.config.option
        if option.repro_all or self.is_named(item):
            return None
        asked = re.findall(r"\w+", option.markexpr or "")
        return next((each for each in reversed(item.on_request) if each not in asked), None)

    def _announce(self, selected: set[SuiteItem], left_out: Counter[str]) -> None:
        others = [each for each in self.config.stash.get(PASSED_OVER, []) if not is_helper(each)]
        plan = Plan(
            len(selected), left_out, tuple(shown_path(self.config, each) for each in others)
        )
        if self.problem:
            plan = Plan(0, {}, problem=str(self.problem), status=int(self.problem.status))
        elif self.config.option.repro_resume:
            plan = self._with_carried(plan, selected)
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput[PAYLOAD] = plan.dumps()
        else:
            RunReporter.of(self.config).expect(plan)

    def _with_carried(self, plan: Plan, selected: set[SuiteItem]) -> Plan:
        ids = {each.cell_id for each in selected if each.cell_id}
        others = list(self.earlier.others(ids, {each.path: None for each in self.items}))
        return dataclasses.replace(
            plan,
            carried=tuple(self.weigh(cell, path) for cell, path in others),
            outdated=sum(is_outdated(cell, path) for cell, path in others),
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, SuiteItem):
            item.complete_report(report)
        return report
