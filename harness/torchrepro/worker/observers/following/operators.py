"""What following does below autograd: draws, free choices, provenances, times and noise."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.backend.isolation import isolated
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.noise import narrow_runs
from torchrepro.worker.observers.following import locations, rng_replay, tensors
from torchrepro.worker.observers.following.provenance import Provenance
from torchrepro.worker.observers.following.roles import UNREPLAYED
from torchrepro.worker.observers.following.timings import Stopwatch
from torchrepro.worker.observers.following.trace import ProcessTrace, UnorderedTrace
from torchrepro.worker.tensors.trees import tensors_in


@dataclass
class CallSpan:
    """The operators that one function call is made of, which each release may choose otherwise."""

    begin: Callable[[], tuple[str, bool]]
    """Meets the inputs. It waits for the first operator, since a view has no values to compare."""
    key: str = ""
    has_same_inputs: bool | None = None
    draws: int = 0
    written: set[int] = field(default_factory=set)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def start(self) -> None:
        if self.has_same_inputs is None:
            self.key, self.has_same_inputs = self.begin()

    @property
    def result_key(self) -> str:
        return f"{self.key}.result"


def run(
    trace: ProcessTrace, span: CallSpan | None, call: OpCall, proceed: Callable[[], Any]
) -> Any:
    if span:
        span.start()
    if strength := trace.noise(span.result_key if span else None):
        proceed = functools.partial(narrow_runs.with_noise, call, strength)
    stopwatch = span.stopwatch if span else Stopwatch()
    given = [each for each in call.tensors if tensors.is_plain(each)]
    provenance = trace.provenances.of(given)
    returned = stopwatch.run(call, proceed)
    made = {id(each): each for each in (*tensors_in(returned), *call.written)}
    results = [each for each in made.values() if tensors.is_plain(each)]
    is_replayed = _settle(trace, span, call, results) if results else None
    if call.kind is Kind.CONSTANT:
        provenance = Provenance()
    own = Provenance(
        frozenset([call.name]), narrow_runs.format_of(call, results), is_replayed is False
    )
    trace.provenances.made(results, provenance.joined(own))
    if span is None:
        if call.kind in (Kind.PRODUCT, Kind.GENERAL):
            identity = (call.name, *(tuple(each.shape) for each in given))
            trace.timings.add(identity, functools.partial(trace.locate, call.name), stopwatch)
        return returned
    span.written.update(tensors.memory(each) for each in call.written if tensors.is_plain(each))
    if is_replayed is not None and span.draws != UNREPLAYED:
        span.draws = span.draws + 1 if is_replayed else UNREPLAYED
    return returned


def _settle(
    trace: ProcessTrace, span: CallSpan | None, call: OpCall, results: list[torch.Tensor]
) -> bool | None:
    """Give results that torch leaves open the lead's values. For a draw, whether that could be."""
    if call.draws_dropout and not call.traits.is_backward:
        return False
    if call.traits.is_uninitialised:
        with isolated():
            tensors.overwrite(results[0], results[0].new_zeros(()).expand_as(results[0]))
    is_draw = call.kind is Kind.RANDOM
    if not is_draw and not rng_replay.is_free_choice(call):
        return None
    within = span.key if span and isinstance(trace, UnorderedTrace) else locations.current().line
    key = trace.key(within, *rng_replay.identity(call, results))
    with isolated():
        theirs = trace.peer.exchange(key, results)
        if theirs is not None and theirs is not results:
            (rng_replay.replay if is_draw else rng_replay.choose)(call, results, theirs)
    return theirs is not None if is_draw else None
