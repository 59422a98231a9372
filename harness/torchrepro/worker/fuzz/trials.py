"""Running one call within a time limit, and saying whether what happened is a fault."""

from __future__ import annotations

import contextlib
import functools
import signal
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

from torchrepro.shared.calls import call_changes, stack_errors
from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.progress import COMPILING_S
from torchrepro.shared.operators import names
from torchrepro.worker.backend import kernels, memory
from torchrepro.worker.cases import exceptions
from torchrepro.worker.fuzz import layouts
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.subject import Drawn
from torchrepro.worker.judge.subjects.meeting import quick_verdict
from torchrepro.worker.ops import draws, judging, rebuilding
from torchrepro.worker.ops.kernels import judging as kernel_judging
from torchrepro.worker.tensors import storages

Named = Mapping[str, torch.Tensor]

HANG_S = 20.0
"""Of processor time, which a busy machine stretches least. CUDA spins while it waits."""
_JUDGING_S = 6.0
REFUSED = Judgement(Outcome.SKIP)


@dataclass(frozen=True)
class UnjudgedRun:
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


def run(
    call: Call, seed: int, values: Named | None = None, *, observes: bool = False
) -> UnjudgedRun:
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
        return UnjudgedRun(error=_with_gpu_fault(f"{type(error).__name__}: {error}"))
    if observed is None:
        return UnjudgedRun(results, None, not rebuilt.margins_touched())
    dtype = call_changes.main_dtype(call)
    reached = frozenset(f"{name} {dtype}" for name in observed.operators)
    return UnjudgedRun(results, None, not rebuilt.margins_touched(), reached, observed.calls)


def judge(
    call: Call,
    seed: int,
    values: Named | None = None,
    on_return: Callable[[], None] = lambda: None,
) -> Judgement:
    """The judge's verdict, or `REFUSED` for an error that is no fault.

    `on_return` is called between the call and its reference.
    """
    if call.kernel:
        with _limited(call, _JUDGING_S):
            found = kernel_judging.judge_call(call, seed)
        if fault := exceptions.gpu_fault():
            return Judgement(Outcome.ERROR, error=f"RuntimeError: {fault}")
        return REFUSED if found.reason is Reason.JUDGE_FAILED else found
    if call.compiled and run(replace(call, compiled=False), seed, values).error:
        return REFUSED  # Eager mode refuses it too.

    @functools.cache
    def wrong_when_dense() -> list[str]:
        same = values or values_of(call, seed)
        twin = judging.judge_call(call_changes.all_dense(call), seed=seed, values=same)
        return [each.output for each in twin.faults]

    with _limited(call, _JUDGING_S):
        if call.is_overload and call.traits.support and not call.compiled:
            found = _judge_draw(call, seed, values)
        else:
            drawn = Drawn(wrong_when_dense)
            found = judging.judge_call(
                call, seed=seed, values=values, drawn=drawn, on_return=on_return
            )
    if found.error is None:
        return found
    return of_error(call, seed, _with_gpu_fault(found.error))


def _judge_draw(call: Call, seed: int, values: Named | None) -> Judgement:
    rebuilt = rebuilding.rebuild(call, seed=seed, values=values, margins=True)
    bound = OpCall.bind(rebuilt.live.function, rebuilt.live.args, rebuilt.live.kwargs)
    torch.manual_seed(seed)
    try:
        with rebuilt.flags():
            result = bound.run()
    except Exception as error:
        return Judgement(Outcome.ERROR, error=f"{type(error).__name__}: {error}")
    touched = rebuilt.margins_touched()
    return (
        judging.outside(touched) if touched else judging.safely(lambda: draws.judge(bound, result))
    )


def of_error(call: Call, seed: int, error: str) -> Judgement:
    """Any error is a fault if the same call runs on dense tensors, unless it says just that."""
    failure = Judgement(Outcome.ERROR, error=error[:4000])
    if stack_errors.is_shortage(error):
        return REFUSED
    if stack_errors.is_the_stacks(error):
        return failure
    if call.compiled or exceptions.gpu_fault() or not layouts.unusual(call):
        return REFUSED
    if run(call_changes.all_dense(call), seed).error or _is_for_its_values(call, seed):
        return REFUSED
    # A caller can mend an input that is refused, but not what autograd hands to a backward pass.
    is_backward = call.order and not run(replace(call, order=0), seed).error
    return REFUSED if stack_errors.refuses_a_layout(error) and not is_backward else failure


def values_of(call: Call, seed: int) -> Named | None:
    """For its dense twin, if an expanded tensor gives the call other values than it would draw."""
    if not any(each.is_expanded for each in call_changes.layouts(call).values()):
        return None
    return rebuilding.rebuild(call, seed=seed).values()


def are_equal(one: Named, other: Named) -> bool:
    return one.keys() == other.keys() and not storages.unequal(one, other)


def are_close(one: Named, other: Named) -> bool:
    """Whether rounding plainly explains how two forms of one call differ."""

    def agree(a: torch.Tensor, b: torch.Tensor) -> bool:
        return a.dtype == b.dtype and not quick_verdict(a, b, "float64").verdict.fault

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
    is_slow = call.compiled or call.kernel or call.operator.endswith(names.PAST_2G)
    signal.setitimer(signal.ITIMER_PROF, COMPILING_S if is_slow else seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
