"""Running a case's cells on the versions of a ladder."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from torchrepro.features.bisect.results import VersionResult
from torchrepro.features.bisect.trials import BisectRequest, Trials
from torchrepro.features.compare import racing
from torchrepro.model import versions
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.modes import MODES, TORCH_DEFAULTS
from torchrepro.model.cells.records import Cell
from torchrepro.model.environments import Environment
from torchrepro.model.errors import StackError, UserError
from torchrepro.model.programs import command_results
from torchrepro.model.programs.commands import Command, Form
from torchrepro.model.text import Progress
from torchrepro.services import case_files, catalog, environments
from torchrepro.services.catalog import Target
from torchrepro.services.execution import pairs, selection
from torchrepro.services.execution.pairs import Pair
from torchrepro.services.execution.runner import Job, Runner
from torchrepro.services.programs.workspaces import Workspace
from torchrepro.shared import folder_view
from torchrepro.shared.codec import encode
from torchrepro.shared.messages.case_info import CaseInfo
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.suggestions import unknown

_MOST_SERVERS = 3


class CaseTrials(Trials):
    forks = True

    def __init__(self, request: BisectRequest, path: Path, say: Progress) -> None:
        super().__init__(request, catalog.source_hash(path), say)
        self._path = path
        self._workspace = None
        if not case_files.is_case_file(path):  # A case makes its own inputs, and keeps no files.
            script = Command(Form.SCRIPT, str(path))
            self._workspace = Workspace.of(script, is_copied=request.copies_folder)
        self._runners: dict[Environment, Runner] = {}
        self._problems: dict[Environment, str] = {}
        self._cases: dict[str, CaseInfo] = {}

    def close(self) -> None:
        while self._runners:
            self._runners.popitem()[1].close()

    def candidates(self) -> tuple[list[CellId], str | None]:
        """The cells that the request names, as the newest version that works lists them."""
        for rung in reversed(self._request.rungs):
            if runner := self._runner(rung):
                self._cases = {case.name: case for case in runner.cases(self._path)}
                cells = self._select(runner)
                return cells, self._cases[cells[0].case].source
        raise self._nothing_runs()

    def _runner(self, rung: Environment) -> Runner | None:
        """None for a version that does not install or import."""
        if rung in self._problems:
            return None
        runner = self._runners.pop(rung, None)
        if runner is None:
            try:
                interpreter = environments.prepare(rung, self._say)
                if self._request.slower:
                    interpreter = racing.with_short_spins(interpreter)
                packages = self._request.packages
                runner = Runner(environments.with_packages(interpreter, rung, packages, self._say))
                runner.stack  # noqa: B018
            except UserError as error:
                if runner is not None:
                    runner.close()
                self._problems[rung] = str(error)
                return None
        self._runners[rung] = runner
        while len(self._runners) > _MOST_SERVERS:
            self._runners.pop(next(iter(self._runners))).close()
        return runner

    def see(
        self,
        rung: Environment,
        cell_id: CellId,
        tries: int = 1,
        *,
        fresh: bool = False,
        again: bool = False,
    ) -> VersionResult:
        entry = f"{rung.name} {tuple(cell_id)} {fresh}"
        seen = None if again else self.saved.seen.get(entry)
        if seen and (len(seen.cells) >= tries or self._enough(seen.cells) or seen.problem):
            return seen
        runner = self._able_runner(rung, cell_id)
        if isinstance(runner, str):
            return VersionResult(rung.name, problem=runner)
        cells = seen.cells if seen else ()
        while len(cells) < tries and not self._enough(cells):
            cells += (self._run(runner, cell_id, fresh=fresh),)
        seen = VersionResult(rung.name, runner.stack, cells)
        self.saved.add(entry, seen)
        return seen

    def cudnn_files(self, rung: Environment) -> Sequence[str]:
        runner = self._runner(rung)
        return runner.machine.cudnn_files if runner else ()

    def _time_pair(
        self, rungs: Sequence[Environment], cell_id: CellId, rounds: int, *, fresh: bool
    ) -> Pair:
        with contextlib.ExitStack() as views:
            sides = []
            for rung in rungs:
                if not (runner := self._runner(rung)):
                    raise StackError(f"{rung.name} no longer runs: {self._problems[rung]}")
                runner.settings = replace(self._request.settings, fresh=fresh, timed=True)
                sides.append(pairs.Side(runner, views.enter_context(self._job(cell_id))))
            if pairs.devices_for(sides) and not sides[0].job.case.is_script:
                return pairs.time_in_turn(sides, rounds)
            return Pair(tuple(side.runner.run(side.job) for side in sides), is_interleaved=True)

    def _able_runner(self, rung: Environment, cell_id: CellId) -> Runner | str:
        least = self._cases[cell_id.case].variant(cell_id.variant).min_torch
        torch = rung.torch if rung.torch != versions.LATEST else None
        too_old = least and torch and versions.parse(torch) < versions.parse(least)
        if too_old and not versions.matches(str(torch), str(least)):
            return f"needs torch {least} or newer"  # This needs no build.
        return self._runner(rung) or self._problems[rung]

    @contextlib.contextmanager
    def _job(self, cell_id: CellId) -> Iterator[Job]:
        """For one try. That of a plain script leaves nothing in the user's folders."""
        case = self._cases[cell_id.case]
        variant = case.variant(cell_id.variant)
        if self._request.slower:
            variant = replace(variant, control=None)  # Another version is its control.
        with self._workspace.fresh() if self._workspace else contextlib.nullcontext() as view:
            more = {folder_view.VARIABLE: json.dumps(encode(view))} if view else {}
            variant = replace(variant, env={**variant.env, **more})
            yield Job(case, variant, MODES[cell_id.mode])

    def _run(self, runner: Runner, cell_id: CellId, *, fresh: bool) -> Cell:
        with self._job(cell_id) as job:
            cell = runner.run(job, replace(self._request.settings, fresh=fresh, timed=False))
        if job.case.is_script and command_results.is_failed_import(cell.message or ""):
            return replace(cell, outcome=Outcome.INCONCLUSIVE, signature=None)
        return cell

    def _select(self, runner: Runner) -> list[CellId]:
        selector, cases = self._request.selector, self._cases.values()
        chosen = selection.jobs(Target(self._path, selector), cases, self._request.mode_names)
        if not chosen:
            names = [*self._cases, *(job.id.label for job in selection.every_job(cases))]
            raise UserError(f"{self._path.name}: {unknown('case', str(selector), names)}")
        # Each device's default mode comes first, since it is what a user runs.
        chosen.sort(key=lambda job: job.mode not in TORCH_DEFAULTS.values())
        chosen.sort(key=lambda job: not (job.mode.compiled and job.variant.compiled))
        able = [job for job in chosen if not runner.machine.obstacle(job.variant, job.mode)]
        return [job.id for job in able or chosen[:1]]

    def _nothing_runs(self) -> UserError:
        name, problem = next((rung.name, problem) for rung, problem in self._problems.items())
        return StackError(f"none of the versions can be run. {name}: {problem}")
