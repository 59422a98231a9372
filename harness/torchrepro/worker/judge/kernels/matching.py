"""Holding a kernel to a plain function: the user's own, or a well-known formula that it equals."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchrepro.shared.operators.formats import FORMATS
from torchrepro.worker.judge import pipeline
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.function_call import RESULT, FunctionCall, floats_in, results_in
from torchrepro.worker.judge.kernels import well_known
from torchrepro.worker.judge.kernels.kernel_call import KernelCall, Run
from torchrepro.worker.judge.kernels.sandbox import unless_refused
from torchrepro.worker.judge.kernels.well_known import Formula, Gentler
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.subject import GRADIENT, Named
from torchrepro.worker.judge.subjects.kernel import PlainSubject
from torchrepro.worker.tensors.trees import tensors_in

_FAR_WORSE = 10.0
"""A variant of a formula, as with another epsilon, is about as far from it on any inputs."""


@dataclass(frozen=True)
class Match:
    formulas: list[Formula]
    """The nearest first. Several fit where the values cannot tell them apart."""
    verdicts: list[OutputVerdict]


def against_reference(kernel: KernelCall, run: Run, plain: Callable[..., Any]) -> list[Any]:
    """It takes the kernel's own arguments."""
    return _judged(kernel, run, replace(kernel.call, function=plain))


def against_formula(kernel: KernelCall, run: Run, formula: Formula) -> list[OutputVerdict]:
    tensors = _inputs(kernel)
    plain = replace(kernel.call, args=(*tensors.values(),), kwargs={}, tensors=tensors)
    return _judged(kernel, run, replace(plain, function=formula.function))


def find(kernel: KernelCall, base: Run) -> Match | None:
    """A formula that it meets, or else one that it meets only on gentler inputs."""
    numbers = [*kernel.call.args, *kernel.call.kwargs.values()]
    tensors = [] if kernel.has_records else [*_inputs(kernel).values()]
    formulas = list(well_known.fitting(tensors, numbers))
    distances = _distances(kernel, base, formulas)
    if near := _near(distances, base):
        found = against_formula(kernel, base, near[0])
        if not pipeline.has_fault(found):
            return Match(near, found)
    for gentler in Gentler:
        apt = [each for each in distances if gentler in each.gentler]
        for gentle, run in _gentler(kernel, base, gentler) if apt else ():
            errors = _distances(gentle, run, apt)
            for formula in _near(errors, run)[:1]:
                is_far = distances[formula] > _FAR_WORSE * errors[formula]
                if is_far and not pipeline.has_fault(against_formula(gentle, run, formula)):
                    return Match([formula], against_formula(kernel, base, formula))
    return None


def _inputs(kernel: KernelCall) -> dict[str, torch.Tensor]:
    """A launch also takes its outputs, unless it works in place."""
    tensors = {k: v for k, v in kernel.call.tensors.items() if k not in kernel.fresh}
    return {k: v for k, v in tensors.items() if k not in kernel.written} or tensors


def _outputs(run: Run) -> Named:
    return {k: v for k, v in run.results.items() if not k.startswith(GRADIENT)}


def _judged(kernel: KernelCall, run: Run, plain: FunctionCall) -> list[OutputVerdict]:
    """The plain function's results stand for the kernel's first ones."""
    own, function = _outputs(run), plain.function

    def named(*args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        made = tensors_in(function(*args, **kwargs))
        return dict(zip([*own, *map(str, range(len(own), len(made)))], made))

    got = {**results_in(dict(own)), **{k: v for k, v in run.results.items() if k not in own}}
    differentiated = plain.differentiated if plain.upstream else ()
    plain = replace(plain, function=named, differentiated=differentiated, draw_upstream=None)
    found = pipeline.judge(PlainSubject(plain, got, is_opaque=run.is_opaque))
    return [replace(each, name=each.name.removeprefix(f"{RESULT}_")) for each in found]


def _distances(kernel: KernelCall, run: Run, formulas: list[Formula]) -> dict[Formula, float]:
    """The relative error against each formula whose results have the kernel's shapes."""
    own, found = floats_in(_outputs(run)), {}
    tensors = [*_inputs(kernel).values()] if formulas else []
    wide = [e.float() if e.is_floating_point() and e.element_size() < 4 else e for e in tensors]
    elements = sum(2 * each.numel() for each in (*tensors, *own))  # With their gradients.
    for formula in formulas:
        if not placing.fits(2 * (formula.work + elements), kernel.call.device):
            continue
        with contextlib.suppress(
            RuntimeError, ValueError, TypeError, IndexError
        ):  # The shapes do not fit after all.
            made = tensors_in(formula.function(*wide))
            if [each.shape for each in made] != [each.shape for each in own[: len(made)]]:
                continue
            sizes = [each.norm().item() for each in made]
            if all(0 < each < math.inf for each in sizes):
                errors = [(a - b).norm().item() / size for a, b, size in zip(made, own, sizes)]
                found[formula] = max(errors) if math.isfinite(sum(errors)) else math.inf
    return found


def _near(distances: dict[Formula, float], run: Run) -> list[Formula]:
    near = [each for each, error in distances.items() if error <= FORMATS[run.coarsest].limit]
    return sorted(near, key=distances.__getitem__)


def _gentler(kernel: KernelCall, base: Run, gentler: Gentler) -> Iterator[tuple[KernelCall, Run]]:
    """Nothing, if the change would alter no input or the kernel refuses it."""
    tensors = _inputs(kernel)
    (first, x), values = next(iter(tensors.items())), {}
    if gentler is Gentler.CENTRED:
        values = {first: x - x.mean(-1, keepdim=True)}
    elif gentler is Gentler.SAME_ROWS:
        values = {k: v[:1].expand_as(v) for k, v in tensors.items() if v.dim() > 2 and len(v) > 1}
    elif gentler is Gentler.ONE_ROW and not any(type(e) is int and e > 1 for e in kernel.call.args):
        tables = list(tensors)[-2:]  # Their first axis has the sections.
        values = {k: v.narrow(int(k in tables), 0, 1) for k, v in tensors.items()}
    elif gentler is Gentler.NONE_IGNORED:
        values = {k: v.clamp(min=0) for k, v in tensors.items() if not v.is_floating_point()}
    elif gentler is Gentler.SMALL and not all(e.isfinite().all() for e in base.results.values()):
        floats = {k: v for k, v in tensors.items() if v.is_floating_point()}
        values = {k: v / max(magnitudes.finite_size(v).max().item(), 1) for k, v in floats.items()}
    elif gentler is Gentler.CROPPED and not kernel.is_launch and kernel.may_resize(x.shape[-1]):
        width = 1 << (x.shape[-1].bit_length() - 1)
        values = {name: each[..., :width] for name, each in tensors.items()}
    if all(torch.equal(each, tensors[name]) for name, each in values.items()):
        return
    if (run := unless_refused(lambda: kernel.run(values))) is None:
        return
    changed = {id(tensors[name]): each for name, each in values.items()}
    yield replace(kernel, call=kernel.call.copy(lambda each: changed.get(id(each), each))), run
