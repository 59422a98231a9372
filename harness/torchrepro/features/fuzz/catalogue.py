"""The operators to fuzz, and the folder of samples from which their calls start."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torchrepro
from torchrepro.features.fuzz.children import FuzzChildren
from torchrepro.features.fuzz.plans import WORKER_GIB, FuzzPlan
from torchrepro.model import text
from torchrepro.model.cells import modes
from torchrepro.model.errors import StackError, UserError
from torchrepro.model.text import Progress
from torchrepro.services import cache, catalog
from torchrepro.services.execution import cell_records
from torchrepro.services.execution.runner import Runner
from torchrepro.services.execution.supervision import Limits
from torchrepro.shared.codec import encode
from torchrepro.shared.messages.fuzzing import (
    FuzzTask,
    Harvested,
    HarvestTask,
    Operators,
    OperatorsTask,
    RecordTask,
)
from torchrepro.shared.messages.stacks import Mode
from torchrepro.shared.messages.tasks import Raised
from torchrepro.shared.suggestions import unknown

T = TypeVar("T")
_HOST = modes.TORCH_DEFAULTS["cpu"]
_LIMIT_S = 600.0
_WRITERS = (
    "shared/calls/description.py",
    "worker/fuzz/samples.py",
    "worker/fuzz/harvest.py",
    "worker/ops/descriptions.py",
)


class _NoAnswer(Exception):
    pass


@dataclass(frozen=True)
class Catalogue:
    folder: Path
    operators: Operators
    notes: tuple[str, ...] = ()


def gather(runner: Runner, plan: FuzzPlan, spare: Path, say: Progress) -> Catalogue:
    """`spare` is an empty folder, for samples that are not kept."""
    folder, notes = spare, []
    others: tuple[str, ...] = ()
    with contextlib.closing(FuzzChildren(runner)) as children:
        if plan.like:
            notes = _record(runner, children, plan, plan.like, spare)
        else:
            try:
                if plan.operators:
                    others = _harvest(children, spare, plan.operators)
                else:
                    folder = _kept_samples(runner, children, spare, say)
            except _NoAnswer as why:
                notes = [f"this stack has no OpInfo ({why}), so only torchrepro's generators ran"]
        task = OperatorsTask(str(folder), plan.operators, samples_only=bool(plan.like))
        try:
            found = _ask(children, task, Operators)
        except _NoAnswer as why:
            raise StackError(f"fuzzing cannot start on torch {runner.stack.torch}: {why}") from None
    if plan.like and not found.names:
        raise UserError(f"{plan.like}: no call to explore" + "".join(f"; {e}" for e in notes))
    for name in found.unknown:
        raise UserError("; ".join([unknown("operator", name, {*found.names, *others}), *notes]))
    return Catalogue(folder, found, tuple(notes))


def _kept_samples(runner: Runner, children: FuzzChildren, spare: Path, say: Progress) -> Path:
    def build(folder: Path) -> None:
        say(f"reading the samples of torch {runner.stack.torch}")
        _harvest(children, folder)

    package = Path(torchrepro.__file__).parent
    files = [Path(runner.machine.torch_file).with_name("version.py")]
    files += [package / each for each in _WRITERS]
    recipe = {"stack": encode(runner.stack), "files": list(map(catalog.source_hash, files))}
    try:
        return cache.obtain(f"samples of torch {runner.stack.torch}", recipe, build, 0.05, say)
    except (OSError, StackError):  # The cache is full, or cannot be written.
        build(spare)
        return spare


def _harvest(children: FuzzChildren, folder: Path, wanted: tuple[str, ...] = ()) -> tuple[str, ...]:
    try:
        return _ask(children, HarvestTask(str(folder), wanted), Harvested).names
    finally:
        children.end(_HOST)  # Importing OpInfo freezes the backend flags.


def _record(
    runner: Runner, children: FuzzChildren, plan: FuzzPlan, path: Path, folder: Path
) -> list[str]:
    """A case that fails has still given its calls up to the one that failed."""
    mode = modes.TORCH_DEFAULTS[plan.modes[-1].device]
    stopped = []
    for case in runner.cases(path):
        if case.is_script:
            raise UserError(f"{path}: not a case file; make one with `torchrepro capture`")
        try:
            task = RecordTask(str(folder), case.path, case.name, mode)
            _ask(children, task, Harvested, mode)
        except _NoAnswer as why:
            stopped.append(f"{case.name}: {why}")
    if not stopped:
        return []
    return [f"{text.counted(len(stopped), 'case')} of {path.name} stopped early, as {stopped[0]}"]


def _ask(children: FuzzChildren, task: FuzzTask, kind: type[T], mode: Mode = _HOST) -> T:
    transcript = children.run(task, mode, _LIMIT_S, WORKER_GIB)
    if answer := transcript.last(kind):
        return answer
    raised = transcript.last(Raised)
    why = raised.message if raised else cell_records.how_it_died(transcript, Limits(_LIMIT_S, 0))[2]
    raise _NoAnswer(why.partition("\n")[0])
