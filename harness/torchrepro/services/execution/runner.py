"""The one way to run a cell."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchrepro.model.cells import cases, reports
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Cell
from torchrepro.model.errors import StackError, UserError
from torchrepro.model.running import controls, sharing
from torchrepro.services import catalog
from torchrepro.services.case_files import is_case_file
from torchrepro.services.execution import cell_records, compiling, machine, stack_caches, turns
from torchrepro.services.execution.connection import ServerLost
from torchrepro.services.execution.fork_server import DEFAULT_TIMEOUT_S, ForkServer
from torchrepro.services.execution.machine import Machine
from torchrepro.services.execution.shared_children import SharedChildren
from torchrepro.services.execution.supervision import Limits, Waiter
from torchrepro.services.hashing import digest
from torchrepro.services.interpreter import Interpreter
from torchrepro.shared.messages.case_info import CaseInfo, VariantInfo
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.progress import COMPILING_S, CompilerSteps
from torchrepro.shared.messages.stacks import Device, Mode, Stack
from torchrepro.shared.messages.tasks import (
    CellTask,
    CompilerChange,
    Done,
    FlagCode,
    FlagsTask,
    ImportTask,
    ListTask,
    Raised,
)

# cuDNN and cuBLAS report a shortage of memory in these words.
_MAYBE_MEMORY = re.compile(
    r"unable to find an engine|find a valid cuDNN algorithm|_STATUS_(NOT_INITIALIZED|ALLOC_FAILED)"
    r"|ALLOCATION_FAILED|out of memory|can't allocate memory"
)


class CaseFileError(UserError):
    """A case file does not load. The other files still run."""


@dataclass(frozen=True)
class Settings:
    timed: bool = True
    fresh: bool = False
    timeout: float | None = None
    """It overrules every case's own limit."""
    seed: int = 0
    data: str | None = None
    max_memory_gib: float | None = None
    rounds: int = 0
    """For `time_in_rounds`."""
    control: str | None = None
    """The measure by which the cell is held against its control, or serves as one."""

    @classmethod
    def of_options(cls, options: object, prefix: str = "") -> Settings:
        """From those options of a run that a verb has. Raises `UserError` for a slip."""
        no_timing, fresh, timeout, seed, data, memory = (
            getattr(options, prefix + name, None)
            for name in ("no_timing", "fresh", "timeout", "seed", "data", "max_memory")
        )
        data = data or os.environ.get("TORCHREPRO_DATA")
        if data and not os.path.isdir(data):
            raise UserError(f"{data}: no such data folder")
        for name, value in (("timeout", timeout), ("max memory", memory)):
            if value is not None and not value > 0:
                raise UserError(f"the {name} must be above 0, not {value:g}")
        if seed and not 0 <= seed < 2**31:
            raise UserError(f"the seed must be from 0 to {2**31 - 1}, not {seed}")
        data = data and os.path.abspath(data)
        return cls(not no_timing, bool(fresh), timeout, seed or 0, data, memory)


@dataclass(frozen=True)
class Job:
    case: CaseInfo
    variant: VariantInfo
    mode: Mode
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that replace the variant's own."""
    change: CompilerChange | None = None
    keeps_verdict: bool = False
    """Whether its file and its seed are all that its right values depend on."""

    @property
    def id(self) -> CellId:
        return CellId(self.case.name, self.variant.name, self.mode.name)

    @property
    def interprets_triton(self) -> bool:
        """Triton's kernels run on a CPU only in its interpreter."""
        return self.mode.device == "cpu" and "triton" in self.variant.needs

    @property
    def variables(self) -> Mapping[str, str]:
        """Those to set before torch loads."""
        return {**({"TRITON_INTERPRET": "1"} if self.interprets_triton else {}), **self.variant.env}

    @property
    def time_limit(self) -> float:
        """Only a compiled case has counted the compiler into a limit of its own."""
        own = self.variant.timeout
        if not self.mode.compiled or (own and self.variant.compiled):
            return own or DEFAULT_TIMEOUT_S
        return (own or DEFAULT_TIMEOUT_S) + COMPILING_S


class Runner:
    """Runs cells one at a time. Runners of one `session` share a server and its references."""

    def __init__(
        self,
        interpreter: Interpreter | None = None,
        settings: Settings | None = None,
        session: str | None = None,
    ) -> None:
        self.interpreter = interpreter or Interpreter()
        self.settings = settings or Settings()
        self.session = session or os.environ.get("TORCHREPRO_SESSION") or secrets.token_hex(8)
        self.output = ""
        """The end of what the last cell printed."""
        self.compiler_steps: Mapping[str, tuple[str, ...]] = {}
        """What the compiler applied in the last cell, if its job had a `change`."""
        self._server = ForkServer(self.interpreter, self.session)
        self._compile_servers: dict[str, ForkServer] = {}
        self._shared = SharedChildren(self._server)
        self._import_errors = functools.cache(self.import_error)

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._shared.close()
        for server in (*self._compile_servers.values(), self._server):
            server.close()

    @property
    def stack(self) -> Stack:
        return self.machine.stack

    @functools.cached_property
    def machine(self) -> Machine:
        """Raises `StackError` if torch does not import, or is not the one asked for."""
        found = self._server.machine()
        self.interpreter.verify(found.stack, found.cudnn_files)
        return found

    def cases(self, path: Path) -> tuple[CaseInfo, ...]:
        """The cases in a file; a plain script is one. Raises `CaseFileError` if it is broken."""
        source_hash = catalog.source_hash(path)
        if not is_case_file(path):
            script = (VariantInfo(fresh=True),)
            return (CaseInfo(path.stem, str(path), source_hash, script, is_script=True),)
        answer = self._server.listing(ListTask(str(path), source_hash))
        if isinstance(answer, Raised):
            where = f" (at {answer.location})" if answer.location else ""
            raise CaseFileError(f"{path.name} does not load: {answer.message}{where}")
        return answer.cases

    def import_error(self, module: str) -> str | None:
        """Why a module does not import in the interpreter under test, if it does not."""
        answer = self._server.ask(ImportTask(module), Done)
        return answer.message if isinstance(answer, Raised) else None

    def flag_code(self, job: Job) -> FlagCode:
        """The statements that set a job's backend flags on this stack."""
        task = FlagsTask(job.mode, job.variant.attention)
        answer = self._server.ask(task, FlagCode)
        if isinstance(answer, Raised):
            raise StackError(f"reading torch's flags failed: {answer.message}")
        return answer

    def run(self, job: Job, settings: Settings | None = None) -> Cell:
        settings = settings or self.settings
        rule = job.variant.control
        if rule:
            # Without timings `slow` could not be seen, and the cell would pass falsely.
            settings = dataclasses.replace(settings, timed=True, control=rule.measure)
        cell, self.output = self._observe(job, settings, check=True)
        if rule and cell.outcome is Outcome.PASS:
            twin = dataclasses.replace(job, variant=job.case.variant(rule.variant))
            control, _ = self._observe(twin, settings, check=False)
            cell = controls.against_control(cell, control, rule)
        return reports.against_report(cell, job.case, job.variant)

    def run_shared(self, job: Job, is_surprise: Callable[[Cell], bool]) -> Cell:
        """In the mode's long-lived process, and again in its own if the result is a surprise.

        The job must be one that `sharing.may_share` allows.
        """
        cannot_fork = self.settings.fresh or not self.machine.can_fork
        if cannot_fork or self.machine.obstacle(job.variant, job.mode):
            return self.run(job)
        try:
            cell, self.output = self._observe(job, self.settings, check=True, shares=True)
        except ServerLost:
            return self.run(job)
        cell = reports.against_report(cell, job.case, job.variant)
        if not is_surprise(cell):
            return cell
        self._shared.end(job.mode)
        return sharing.confirmed(cell, self.run(job)) if cell.shared else cell

    def time_in_rounds(self, job: Job, rounds: int, device: Device, wait: Waiter) -> Cell:
        """Time a cell in a process of its own, on a device that the caller has reserved."""
        settings = dataclasses.replace(self.settings, timed=True, rounds=rounds)
        return self._observe(job, settings, check=False, seat=(device, wait))[0]

    def _observe(
        self,
        job: Job,
        settings: Settings,
        *,
        check: bool,
        shares: bool = False,
        seat: tuple[Device, Waiter] | None = None,
    ) -> tuple[Cell, str]:
        """The cell's record, and what it printed."""
        blank = _blank_cell(job)
        if obstacle := self.machine.obstacle(job.variant, job.mode):
            return dataclasses.replace(blank, **vars(obstacle)), ""

        task = _task(job, settings, self._server.folder, check=check)
        if job.keeps_verdict and not settings.data and self._verdicts:
            name = f"{Path(task.reference_path).name}-{job.mode.name}"
            task = dataclasses.replace(task, verdict_path=str(self._verdicts / name))
        most_gib = settings.max_memory_gib or 0.9 * self.machine.host.total_gib
        limits = Limits(settings.timeout or job.time_limit, most_gib * 2**30)
        redactor = machine.redactor([Path(job.case.path).parent, settings.data or ""])
        fresh = settings.fresh or job.variant.fresh or not self.machine.can_fork
        if job.interprets_triton:
            # The server has loaded Triton without its interpreter. A fork is enough for a skip.
            fresh = fresh or not any(map(self._import_errors, job.variant.needs))
        server, variables = self.server_for(job.mode), job.variables
        if job.mode.compiled and not job.variant.compiled:
            variables = {**compiling.for_a_whole_step(), **variables}
        need, count = machine.demand(job.variant, job.mode)
        devices = [each for each in self.machine.devices(job.mode.device) if each.total_gib >= need]

        # A shortage of memory beside other cells may be the harness's doing, so a cell that meets
        # one runs again in a process of its own, with the whole device reserved.
        for gib in (need,) if seat else (need, float("inf")):
            shares = shares and gib == need
            preferred = self._shared.device_of(job.mode) if shares else None
            try:
                own = self._seat(devices, count, gib, job, preferred)
                with contextlib.nullcontext(seat) if seat else own as (device, take_turn):
                    env = {**variables, "CUDA_VISIBLE_DEVICES": device.selector}
                    if shares:
                        transcript = self._shared.execute(task, limits, device, env, take_turn)
                    else:
                        transcript = server.execute(
                            task, limits, fresh=fresh, env=env, wait_for_turn=take_turn
                        )
            except ServerLost:
                if shares:
                    raise
                message = "the fork server was killed each time that this cell ran"
                return dataclasses.replace(blank, message=message), ""
            steps = transcript.last(CompilerSteps)
            self.compiler_steps = steps.applied if steps else {}
            cell = cell_records.to_cell(blank, job.case, transcript, limits, redactor)
            if cell.outcome is not Outcome.OOM and not _MAYBE_MEMORY.search(cell.message or ""):
                break
        return cell, cell_records.own_output(transcript)

    @contextlib.contextmanager
    def _seat(
        self, devices: Sequence[Device], count: int, gib: float, job: Job, preferred: Device | None
    ) -> Iterator[tuple[Device, Waiter]]:
        with turns.reserve_several(devices, count, gib, preferred) as (device, *others):
            named = {"cpu": self.machine.host, job.mode.device: device}
            selector = ",".join(each.selector for each in (device, *others))
            with turns.of_cell(named, job.variant.threads, others) as take_turn:
                yield dataclasses.replace(device, selector=selector), take_turn

    @functools.cached_property
    def _verdicts(self) -> Path | None:
        environment = self.interpreter.environment()
        recipe = self._server.once("judged", lambda: stack_caches.judged(self.machine, environment))
        return stack_caches.folder("verdicts", self.machine, recipe)

    def server_for(self, mode: Mode) -> ForkServer:
        """A compile mode has its own, so that no other cell meets a compiler that has been used."""
        if not mode.compiled:
            return self._server
        if mode.device not in self._compile_servers:
            base, spare = self.interpreter, self._server.folder / "kernels"
            more = compiling.variables(self.machine, mode.device, base.environment(), spare)
            interpreter = dataclasses.replace(base, env={**base.env, **more})
            self._compile_servers[mode.device] = ForkServer(interpreter, self.session)
        return self._compile_servers[mode.device]


def _blank_cell(job: Job) -> Cell:
    return Cell(
        *job.id,
        Outcome.INCONCLUSIVE,
        threads=job.variant.threads,
        file=cases.public_file(job.case),
        source=job.case.source,
        source_hash=job.case.source_hash,
    )


def _task(job: Job, settings: Settings, folder: Path, *, check: bool) -> CellTask:
    variant = [job.case.path, job.case.source_hash, job.case.name, job.variant.name]
    reference = digest([variant, job.arguments, settings.seed, settings.data])
    return CellTask(
        job.case.path,
        job.case.name,
        job.variant.name,
        job.mode,
        str(folder / reference),
        arguments=job.arguments,
        is_script=job.case.is_script,
        threads=job.variant.threads,
        seed=settings.seed,
        data=settings.data,
        timed=settings.timed,
        check=check,
        counts_assertions=job.variant.reference is None,
        change=job.change,
        rounds=settings.rounds,
        in_full=job.case.kind == "model" or bool(settings.control or settings.rounds),
        control=settings.control,
    )
