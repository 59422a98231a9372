"""The right values: a case's step in float64 on plain kernels, shared between a run's cells."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from torchrepro.shared.messages.progress import Phase, Reporter
from torchrepro.worker.backend import flags, isolation, threads
from torchrepro.worker.cases import outputs
from torchrepro.worker.cases.loaded_case import LoadedCase, host_turn
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.noise.choices import ChoiceReplayer
from torchrepro.worker.judge.noise.kernel_noise import KernelPrecision
from torchrepro.worker.judge.noise.perturbed_runs import PerturbedRuns
from torchrepro.worker.judge.noise.shadows import Lineage, Shadows
from torchrepro.worker.judge.oracles.cross_checks import CrossChecks
from torchrepro.worker.judge.references.evaluation import Evaluation, NeedsTheDevice
from torchrepro.worker.judge.references.reference_make import ReferenceMake

_MOST_SHARED_BYTES = 1 << 29


@dataclass(frozen=True)
class RightValues:
    """One output of the reference."""

    values: torch.Tensor
    dtype: torch.dtype | None
    """The dtype that the step should give it, where that is known."""
    lineage: Lineage
    before: torch.Tensor | None = None
    """For an output that the step updates in place, its values until then."""
    lanes: tuple[torch.Tensor, ...] = ()
    """Its values under simulated rounding."""

    @property
    def lacks_its_noise(self) -> bool:
        """Whether it is rounded, and no perturbed run shows by how much."""
        return bool(self.lineage.formats) and not self.lanes


@dataclass(frozen=True)
class Reference:
    outputs: dict[str, RightValues]
    is_shadowed: bool = True
    """False if the case could only be run on float64 copies of its inputs."""
    depends_on_mode: bool = False
    depends_on_device: bool = False
    uses_autocast: bool = False
    has_choices: bool = False
    operators: frozenset[tuple[str, str]] = frozenset()
    formats_read_by_python: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()
    work: int = 0
    peak_bytes: int = 0


@dataclass(frozen=True)
class ReferenceRequest:
    subject: LoadedCase
    kernels: KernelPrecision
    on_device: bool
    """Whether the case's own code runs on the cell's device. Its operators still do not."""
    calls: int = 1
    """The outputs are those of this call of the step."""
    lanes: int = 1
    strength: float = 1.0
    replayer: ChoiceReplayer | None = None
    threads: int | None = None


def shared(reporter: Reporter, request: ReferenceRequest, stem: str) -> Reference:
    """The variant's reference, computed by the first cell to need it and kept at `stem`."""
    subject = request.subject
    stem = f"{stem}-{subject.reference_device}"
    for_all, for_device, for_mode = (
        f"{stem}-{x}.pt" for x in ("", subject.device, subject.mode.name)
    )
    usable = [for_mode, for_device] + ([] if request.on_device else [for_all])
    reporter.enter(Phase.QUEUE)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            fcntl.flock(held.enter_context(open(f"{stem}.lock", "w")), fcntl.LOCK_EX)
        for path in filter(os.path.exists, usable):
            held.close()
            reporter.enter(Phase.REFERENCE, host_turn(subject.device))
            loaded: Reference = torch.load(path, map_location="cpu", weights_only=False)
            return loaded
        right = compute(reporter, request)
        if sum(each.values.numel() * 8 for each in right.outputs.values()) <= _MOST_SHARED_BYTES:
            path = for_device if right.depends_on_device or request.on_device else for_all
            _save(right, for_mode if right.depends_on_mode else path)
        return right


def compute(reporter: Reporter, request: ReferenceRequest) -> Reference:
    """With shadows where they can follow the case, and else on float64 copies of its inputs."""
    with contextlib.suppress(Exception):  # If the fault is the case's, the second way meets it too.
        return with_shadows(reporter, request)
    return _on_copies(reporter, request)


def with_shadows(reporter: Reporter, request: ReferenceRequest) -> Reference:
    reporter.enter(Phase.REFERENCE, request.subject.reference_device)
    with contextlib.suppress(NeedsTheDevice):
        return _evaluate(request)
    return _evaluate(dataclasses.replace(request, on_device=True))


def _evaluate(request: ReferenceRequest) -> Reference:
    subject = request.subject
    device = subject.device if request.on_device else subject.reference_device
    shadows, cross_checks = Shadows(subject.reference_device), CrossChecks(subject.device == "cuda")
    runs = PerturbedRuns(
        shadows, request.kernels, cross_checks, request.lanes, request.strength, request.replayer
    )
    thread_count, review = request.threads, None
    if not thread_count:
        team = threads.Team()
        thread_count, review = team.size, team.review
    evaluation = Evaluation(runs, is_off_device=device != subject.device, before_each=review)
    make = ReferenceMake(subject, device, evaluation)
    with _independent(thread_count), evaluation.running():
        step = subject.set_up(make, is_reference=True)
        shadows.in_step = True
        for _ in range(request.calls):
            returned = step()
        named = outputs.named(returned)
    right = collected(evaluation, named, lambda each: outputs.real(each, copy=False))
    return dataclasses.replace(right, depends_on_mode=make.depends_on_mode)


def collected(
    evaluation: Evaluation,
    named: Mapping[str, torch.Tensor],
    real: Callable[[torch.Tensor], torch.Tensor],
) -> Reference:
    """The right values of tensors that were computed under `evaluation`, each through `real`."""
    runs, shadows = evaluation.runs, evaluation.shadows
    cross_checks = runs.cross_checks
    shadows.sweep()
    right = {}
    for name, tensor in named.items():
        values, *lanes = map(real, shadows.read(tensor))
        before = shadows.before_step(tensor)
        before = None if before is None else real(before)
        right[name] = RightValues(values, tensor.dtype, shadows.lineage(tensor), before, (*lanes,))
    return Reference(
        right,
        depends_on_device=runs.depends_on_device or cross_checks.asked_the_gpu,
        uses_autocast=runs.uses_autocast,
        has_choices=runs.has_choices,
        operators=frozenset(evaluation.operators),
        formats_read_by_python=frozenset(runs.formats_read_by_python),
        notes=tuple(each.words for each in cross_checks.disagreements if each.is_outvoted),
        work=runs.work,
        peak_bytes=shadows.peak_bytes,
    )


def _on_copies(reporter: Reporter, request: ReferenceRequest) -> Reference:
    subject = request.subject
    reporter.enter(Phase.REFERENCE, subject.reference_device)
    make = subject.make(is_reference=True)
    with _independent(threads.half_of_the_idle_cores()), flags.on_autocast(lambda _: False):
        step = subject.set_up(make, is_reference=True)
        device = torch.device(subject.reference_device)
        with _narrowing_casts() as casts, isolation.same_generators(device) as has_drawn:
            for _ in range(request.calls):
                returned = step()
        named = outputs.named(returned)
    right = {}
    for name, tensor in named.items():
        is_narrow = casts or tensor.dtype != precision.widest(tensor.dtype)
        doubts = ["not float64 in the reference"] if is_narrow else []
        lineage = Lineage(doubts=frozenset(doubts), is_random=bool(has_drawn))
        right[name] = RightValues(outputs.real(tensor), None, lineage)
    return Reference(right, is_shadowed=False, depends_on_mode=make.depends_on_mode)


@contextlib.contextmanager
def _narrowing_casts() -> Iterator[list[str]]:
    """Notes each cast out of float64. Watching every operator would be too slow for these cases."""
    casts: list[str] = []

    def noting(name: str, cast: Any) -> Any:
        def noted(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            result = cast(tensor, *args, **kwargs)
            dtype = getattr(result, "dtype", tensor.dtype)
            if tensor.dtype is torch.float64 and dtype != precision.widest(dtype):
                casts.append(name)
            return result

        return noted

    with contextlib.ExitStack() as undo:
        for name in ("float", "half", "bfloat16", "to", "type", "type_as"):
            undo.enter_context(
                mock.patch.object(torch.Tensor, name, noting(name, getattr(torch.Tensor, name)))
            )
        yield casts


@contextlib.contextmanager
def _independent(thread_count: int) -> Iterator[None]:
    with flags.plain_kernels(), flags.uncompiled(), contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(thread_count)
        yield


def _save(reference: Reference, path: str) -> None:
    try:
        torch.save(reference, path + ".part")
        os.replace(path + ".part", path)
    except (OSError, RuntimeError):  # With a full disk, the next cell computes its own.
        with contextlib.suppress(OSError):
            os.remove(path + ".part")
