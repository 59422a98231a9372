"""The one way to run a cell."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import re
import secrets
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchrepro.model import controls, signatures
from torchrepro.model.cases import CaseInfo, VariantInfo
from torchrepro.model.codec import decode, encode
from torchrepro.model.errors import StackError, UserError
from torchrepro.model.modes import Mode
from torchrepro.model.records import Cell, Outcome, Stack
from torchrepro.services import catalog, endings, locks, machine, sharing
from torchrepro.services.connection import Connection, ServerLost, session_folder
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.machine import CONTEXT_GIB, Machine
from torchrepro.services.supervision import Ending, Limits, supervise

DEFAULT_TIMEOUT_S = 120.0
_TRIES = 4
# What a shortage of memory looks like from inside cuDNN and cuBLAS.
_MAYBE_MEMORY = re.compile(
    r"unable to find an engine|find a valid cuDNN algorithm|_STATUS_(NOT_INITIALIZED|ALLOC_FAILED)"
    r"|ALLOCATION_FAILED|out of memory|too much memory|can't allocate memory"
)


class CaseFileError(UserError):
    """A case file does not load. The other files still run."""


@dataclass(frozen=True)
class Settings:
    timed: bool = True
    fresh: bool = False
    timeout: float | None = None
    """Overrules every case's own limit."""
    seed: int = 0
    data: str | None = None
    max_memory_gib: float | None = None


@dataclass(frozen=True)
class Job:
    case: CaseInfo
    variant: VariantInfo
    mode: Mode
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that replace the variant's own."""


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
        self._folder = session_folder(_digest([self.session, encode(self.interpreter)]))
        self._connection: Connection | None = None

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    @property
    def stack(self) -> Stack:
        return self.machine.stack

    @functools.cached_property
    def machine(self) -> Machine:
        """Raises `StackError` if torch does not import, or is not the one asked for."""
        found = decode(Machine, self._once("machine", self._probe))
        self.interpreter.verify(found.stack, found.cudnn_files)
        return found

    def cases(self, path: Path) -> tuple[CaseInfo, ...]:
        """The cases in a file; a plain script is one. Raises `CaseFileError` if it is broken."""
        known = {"path": str(path), "source_hash": catalog.source_hash(path)}
        if not catalog.is_case_file(path):
            script = (VariantInfo(fresh=True),)
            return (CaseInfo(path.stem, str(path), known["source_hash"], script, is_script=True),)
        facts = self._once(_digest(known), lambda: self._list(path))
        if "cases" not in facts:
            where = f" (at {facts['location']})" if facts.get("location") else ""
            raise CaseFileError(f"{path.name} does not load: {facts['message']}{where}")
        return tuple(decode(CaseInfo, {**each, **known}) for each in facts["cases"])

    def import_error(self, module: str) -> str | None:
        """Why a module does not import in the interpreter under test, if it does not."""
        return self._ask({"do": "import", "module": module}).get("message")

    def run(self, job: Job, settings: Settings | None = None) -> Cell:
        settings = settings or self.settings
        rule = job.variant.control
        if rule is None:
            cell = self._run(job, settings)
        else:
            # Without timings `slow` could not be seen, and the cell would pass falsely.
            settings = dataclasses.replace(settings, timed=True)
            cell, output = self._run(job, settings), self.output
            if cell.outcome is Outcome.PASS:
                twin = dataclasses.replace(job, variant=job.case.variant(rule.variant))
                cell = controls.against_control(cell, self._run(twin, settings, check=False), rule)
            self.output = output
        return _against_report(cell, job)

    def _run(self, job: Job, settings: Settings, *, check: bool = True) -> Cell:
        self.output = ""
        blank = Cell(
            job.case.name,
            job.variant.name,
            job.mode.name,
            Outcome.INCONCLUSIVE,
            threads=job.variant.threads,
            file=job.case.file,
            source=job.case.source,
            source_hash=job.case.source_hash,
        )
        if obstacle := self.machine.obstacle(job.variant, job.mode):
            return dataclasses.replace(blank, outcome=obstacle[0], message=obstacle[1])
        most_gib = settings.max_memory_gib or 0.9 * self.machine.host.total_gib
        limits = Limits(
            settings.timeout or job.variant.timeout or DEFAULT_TIMEOUT_S, most_gib * 2**30
        )
        redactor = machine.redactor([Path(job.case.path).parent, settings.data or ""])
        # A shortage of memory beside other cells may be the harness's doing: try again alone.
        for gib in (job.variant.memory + CONTEXT_GIB, float("inf")):
            try:
                ending = self._execute(job, settings, limits, gib, check)
            except ServerLost:
                message = "the fork server was killed each time that this cell ran"
                return dataclasses.replace(blank, message=message)
            cell = endings.to_cell(blank, job.case, ending, limits, redactor)
            if cell.outcome is not Outcome.OOM and not _MAYBE_MEMORY.search(cell.message or ""):
                break
        self.output = endings.own_output(ending)
        return cell

    def _execute(
        self, job: Job, settings: Settings, limits: Limits, gib: float, check: bool
    ) -> Ending:
        identity = [job.case.path, job.case.source_hash, job.case.name, job.variant.name]
        reference = _digest([identity, job.arguments, settings.seed, settings.data])
        task = {
            "do": "script" if job.case.is_script else "cell",
            "path": job.case.path,
            "case": job.case.name,
            "variant": job.variant.name,
            "arguments": job.arguments,
            "mode": encode(job.mode),
            "threads": job.variant.threads,
            "seed": settings.seed,
            "data": settings.data,
            "timed": settings.timed,
            "check": check,
            "reference": str(self._folder / reference),
        }
        need = job.variant.memory + CONTEXT_GIB
        devices = [each for each in self.machine.devices(job.mode.device) if each.total_gib >= need]
        turn = sharing.Turn()
        with sharing.reserve(devices, gib) as device, contextlib.ExitStack() as cleanup:
            cleanup.callback(turn.release)
            places = {None: None, "cpu": self.machine.host, job.mode.device: device}
            return self._supervise(
                task,
                limits,
                fresh=settings.fresh or job.variant.fresh or not self.machine.can_fork,
                env={**job.variant.env, "CUDA_VISIBLE_DEVICES": device.selector},
                wait_for_turn=lambda kind, alone: turn.take(places[kind], alone=alone),
            )

    def _supervise(self, task: Mapping[str, Any], limits: Limits, **how: Any) -> Ending:
        """A killed server is restarted, and the task with it."""
        for _ in range(_TRIES):
            try:
                return supervise(self._connect(), task, limits, **how)
            except ServerLost:
                self.close()
            except BaseException:
                self.close()  # The child's last messages would be read as the next one's.
                raise
        raise ServerLost

    def _connect(self) -> Connection:
        if self._connection is None:
            self._connection = Connection(self.interpreter, self._folder)
        return self._connection

    def _ask(self, task: Mapping[str, Any], *, fresh: bool = False) -> dict[str, Any]:
        limits = Limits(DEFAULT_TIMEOUT_S, 0.9 * sharing.host().total_gib * 2**30)
        try:
            ending = self._supervise(task, limits, fresh=fresh or sys.platform == "darwin")
        except ServerLost:
            return {"message": "the fork server keeps dying"}
        if ending.facts.get("done"):
            return ending.facts
        return {"message": endings.how_it_died(ending, limits)[2]}

    def _list(self, path: Path) -> dict[str, Any]:
        return self._ask({"do": "list", "path": str(path)})

    def _probe(self) -> dict[str, Any]:
        present = machine.gpu_present(self.interpreter.environment().get("CUDA_VISIBLE_DEVICES"))
        task = {"do": "probe", "smoke": self.interpreter.is_built}
        facts, can_fork = self._ask(task), sys.platform != "darwin"
        if "stack" not in facts or (present and not facts["gpus"]):
            # Something that torch imports may have started CUDA, which no fork survives.
            facts = self._ask(task, fresh=True)
            can_fork = can_fork and "stack" in facts and not facts["gpus"]
        if "stack" not in facts:
            raise StackError(f"{self.interpreter.python}: probing torch failed: {facts['message']}")
        found = {"host": encode(sharing.host()), "gpu_present": present, "can_fork": can_fork}
        return {**facts, **found}

    def _once(self, name: str, compute: Callable[[], dict[str, Any]]) -> Any:
        """An answer that the session's first runner to ask works out for all."""
        self._connect()
        path = self._folder / f"{name}.json"
        with locks.locked(locks.private_folder(self._folder) / f"{name}.lock"):
            with contextlib.suppress(OSError, ValueError):
                return json.loads(path.read_text())
            answer = compute()
            with contextlib.suppress(OSError):
                path.write_text(json.dumps(answer))
            return answer


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def _against_report(cell: Cell, job: Job) -> Cell:
    """Say whether a failure is the reported one, and whether the step took the claimed path."""
    notes = [
        f"did not reach {claim} in {cell.mode}, so it does not test the report's path here"
        for modes, claim in job.variant.reaches.items()
        if cell.outcome is Outcome.PASS
        and cell.mode.startswith(modes)
        and not any(claim in name for name in (*cell.kernels, *cell.backend))
    ]
    words = f"{cell.signature}\n{cell.message}"
    matches = cell.outcome.failed and any(
        signatures.mentions(words, phrase) for phrase in job.case.symptom
    )
    return dataclasses.replace(cell, matches_report=matches, notes=(*cell.notes, *notes))
