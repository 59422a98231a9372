"""Running one call within a time limit, and saying whether what happened is a fault."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from torchrepro.shared.calls import call_changes
from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.operators.formats import FORMATS
from torchrepro.shared.protocol import COMPILING_S, Fault, FaultKind, Outcome
from torchrepro.worker.backend import kernels, memory
from torchrepro.worker.cases import exceptions
from torchrepro.worker.fuzz import layouts, refusals
from torchrepro.worker.ops import judging, rebuilding
from torchrepro.worker.tensors import storages

Named = Mapping[str, torch.Tensor]

HANG_S = 20.0
"""Of processor time, which a busy machine stretches least. CUDA spins while it waits."""
_JUDGING_S = 6.0
_LEAST_ERRORS = {"bfloat16": 6e-2, "float16": 8e-3}
_LEAST_ERROR = 2e-4
"""Inputs are near 1, and among so many calls some results cancel to almost nothing by chance."""
_MOST_FROM_REPEATS = 0.25
_MOST_IF_RARE = 0.1
_CLOSE = {torch.float16: 2e-2, torch.bfloat16: 1e-1, torch.float64: 1e-9}
REFUSED = Judgement(Outcome.SKIP)


@dataclass(frozen=True)
class Run:
    """A call as it ran, with no verdict."""

    results: Named = field(default_factory=dict)
    """Its outputs, the arguments that it changed, and its gradients."""
    error: str | None = None
    kept_its_margins: bool = True
    kernels: frozenset[str] = frozenset()
    operators: int = 0

    @property
    def outputs(self) -> dict[str, torch.Tensor]:
        return {name: each for name, each in self.results.items() if name.startswith("output")}


def run(call: Call, seed: int, values: Named | None = None, *, observes: bool = False) -> Run:
    """Eagerly, with NaN round each buffer. Values do not depend on layouts, but for expansion."""
    rebuilt = rebuilding.rebuild(call, seed=seed, values=values, margins=True)
    torch.default_generator.manual_seed(seed)
    is_host = call.device == "cpu"  # On a GPU it would cost more than the call.
    fresh = memory.fresh_memory_as_nan("cpu") if is_host else contextlib.nullcontext()
    observing = kernels.observe() if observes else contextlib.nullcontext()
    try:
        with _limited(call, HANG_S), observing as observed, fresh:
            results = rebuilt.run()
            if not is_host:
                torch.cuda.synchronize()
    except Exception as error:
        return Run(error=_with_gpu_fault(f"{type(error).__name__}: {error}"))
    if observed is None:
        return Run(results, None, not rebuilt.margins_touched())
    dtype = call_changes.main_dtype(call)
    reached = frozenset(f"{name} {dtype}" for name in observed.operators)
    return Run(results, None, not rebuilt.margins_touched(), reached, observed.calls)


def judge(call: Call, seed: int, values: Named | None = None) -> Judgement:
    """The judge's verdict, or `REFUSED` for an error that is no fault."""
    if call.compiled and run(replace(call, compiled=False), seed, values).error:
        return REFUSED  # Eager mode refuses it too.
    with _limited(call, _JUDGING_S):
        found = judging.judge_call(call, seed=seed, values=values)
    if found.outcome is Outcome.WRONG and _is_slight(call, found):
        return Judgement(Outcome.PASS, "its error is tiny beside its inputs")
    if found.faults and _are_at_an_edge(call, seed, found.faults):
        return Judgement(Outcome.PASS, "its values are at the edge of what can be computed")
    if found.error is None:
        return found
    return of_error(call, seed, _with_gpu_fault(found.error))


def _are_at_an_edge(call: Call, seed: int, faults: Sequence[Fault]) -> bool:
    """Repeated values make 0/0, and a backward formula keeps its terms in float16's short range."""
    is_expanded = any(each.is_expanded for each in call.tensors.values())
    is_half = call_changes.working_dtype(call) == "float16"
    for each in faults:
        is_half_gradient = is_half and each.output.startswith("grad")
        overflows = is_half_gradient and each.kind in (FaultKind.INF, FaultKind.NAN)
        if not (overflows or (is_expanded and each.kind is FaultKind.LACKS_NAN)):
            return False
    if all(each.kind is not FaultKind.NAN for each in faults):
        return True
    # A NaN may be stray memory's, unless the result overflowed.
    return any(each.isinf().any() for each in run(call, seed).outputs.values())


def _is_slight(call: Call, found: Judgement) -> bool:
    """In 16 bits, a few of many elements are ill-conditioned, and lose most of their digits."""
    least = _least_error(call)
    is_narrow = call_changes.working_dtype(call) in _LEAST_ERRORS
    is_rare = is_narrow and found.overall_error < least and found.largest_error < _MOST_IF_RARE
    return is_rare or found.largest_error < least


def _least_error(call: Call) -> float:
    """A sum of one repeated value rounds the same way each time, so its error keeps growing."""
    found = call_changes.layouts(call).values()
    repeats = [n for each in found for n, stride in zip(each.shape, each.strides) if not stride]
    dtype = call_changes.working_dtype(call)
    if call.operator == "torch.nn.functional.embedding_bag" and dtype == "float32":
        repeats.append(_uses_of_a_row(call))
    growth = (
        max(repeats, default=0) * FORMATS[dtype if dtype in _LEAST_ERRORS else "float32"].roundoff
    )
    return max(_LEAST_ERRORS.get(dtype, _LEAST_ERROR), min(growth, _MOST_FROM_REPEATS))


def _uses_of_a_row(bag: Call) -> int:
    """A bag that is longer than its table takes each row many times."""
    rows = bag.tensors["weight"].shape[:1]
    return bag.tensors["input"].count // max([1, *rows])


def of_error(call: Call, seed: int, error: str) -> Judgement:
    """Any error is a fault if the same call runs on dense tensors, unless it says just that."""
    failure = Judgement(Outcome.ERROR, error=error[:4000])
    if refusals.is_shortage(error):
        return REFUSED
    if refusals.is_internal(error):
        return failure
    if call.compiled or exceptions.gpu_fault() or not layouts.unusual(call):
        return REFUSED
    if run(call_changes.all_dense(call), seed).error or _is_for_its_values(call, seed):
        return REFUSED
    # A caller can mend an input that is refused, but not what autograd hands to a backward pass.
    is_backward = call.order and not run(replace(call, order=0), seed).error
    return REFUSED if refusals.refuses_a_layout(error) and not is_backward else failure


def values_of(call: Call, seed: int) -> Named | None:
    """For its dense twin, if an expanded tensor gives the call other values than it would draw."""
    if not any(each.is_expanded for each in call_changes.layouts(call).values()):
        return None
    return rebuilding.rebuild(call, seed=seed).values()


def are_equal(one: Named, other: Named) -> bool:
    return one.keys() == other.keys() and not storages.unequal(one, other)


def summed_where_expanded(call: Call, results: Named) -> Named:
    """How a gradient is shared among the elements of an expanded axis is left open."""
    found = dict(results)
    for name, layout in call.tensors.items():
        axes = [axis for axis, stride in enumerate(layout.strides) if not stride]
        if layout.is_expanded and f"grad_{name}" in found:
            found[f"grad_{name}"] = found[f"grad_{name}"].sum(axes)
    return found


def are_close(one: Named, other: Named) -> bool:
    """Loosely. It only decides whether the judge is asked."""

    def agree(a: torch.Tensor, b: torch.Tensor) -> bool:
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        if a.is_complex():
            a, b = (torch.view_as_real(each.resolve_conj()) for each in (a, b))
        if not a.is_floating_point():
            return False
        limit, a, b = _CLOSE.get(a.dtype, 1e-4), a.double(), b.double()
        floor = limit * float(b.abs().nan_to_num(0, 0).mean())
        return torch.allclose(a, b, limit, floor, equal_nan=True)

    return one.keys() == other.keys() and all(
        agree(one[name], other[name]) for name in storages.unequal(one, other)
    )


def _is_for_its_values(call: Call, seed: int) -> bool:
    values = values_of(call, seed)
    return bool(values and run(call_changes.all_dense(call), seed, values).error)


def _with_gpu_fault(error: str) -> str:
    """CUDA reports a fault late, so a library that meets it first may name another cause."""
    fault = exceptions.gpu_fault()
    return f"RuntimeError: {fault}" if fault and fault not in error else error


@contextlib.contextmanager
def _limited(call: Call, seconds: float) -> Iterator[None]:
    """No handler could interrupt a kernel, so the signal ends the process."""
    is_slow = call.compiled or call.operator.endswith("_past_2g")
    signal.setitimer(signal.ITIMER_PROF, COMPILING_S if is_slow else seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
