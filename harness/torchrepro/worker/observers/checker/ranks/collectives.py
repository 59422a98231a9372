"""Noting a sample of what each rank gives to a collective, and of what it gets back."""

from __future__ import annotations

import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch

from torchrepro.shared.calls.judgements import unchecked
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.check_log import Level
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.shared.operators.traits import Exchange, Kind
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.calls.op_call import OpCall, describe
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.observers.checker.ranks.exchanges import Share
from torchrepro.worker.observers.checker.ranks.leftovers import Leftovers
from torchrepro.worker.observers.checker.ranks.meetings import Meetings
from torchrepro.worker.observers.checker.registry import CallRegistry, Report
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall, Proceed
from torchrepro.worker.watch.watch import Watch

_SAMPLED = 512
_MOST_RUNS = 32
"""Of one line's. The first step is seen on every rank, so they all note the same ones."""


@dataclass
class _InFlight:
    share: Share
    site: LiveCall
    call: OpCall
    outputs: list[torch.Tensor]
    work: Any
    """None for a functional collective, which ends with the operator that waits for its result."""
    unseen_runs: int
    caller: FrameType | None
    """If it is not asynchronous, the function of torch's that waits for it before it returns."""

    def meets(self, tensors: Sequence[torch.Tensor]) -> bool:
        return any(storages.overlap(one, other) for one in self.outputs for other in tensors)


class Collectives:
    def __init__(
        self, watch: Watch, registry: CallRegistry, meetings: Meetings, report: Report
    ) -> None:
        self._watch, self._registry, self._meetings = watch, registry, meetings
        self._leftovers = Leftovers(report)
        self._runs: Counter[int] = Counter()
        self._in_flight: list[_InFlight] = []
        self._messages: Counter[Hashable] = Counter()
        self._has_lost_count = False

    def function(self, call: LiveCall) -> None:
        self.collect()
        self._leftovers.read(call, is_operator=False)

    def before_operator(self, call: LiveCall) -> None:
        self.collect(call)
        self._leftovers.read(call, is_operator=True)

    def collect(self, call: LiveCall | None = None) -> None:
        """Before each call, and so before it can change what has arrived. `call` is an operator."""
        if not self._in_flight:
            return
        traits = describe(call.function).traits if call else None
        reads = call and traits and traits.kind is not Kind.VIEW and not traits.reads_only_shape
        given = (
            list(filter(is_plain, tensors_in((call.args, call.kwargs)))) if call and reads else []
        )
        for each in [each for each in self._in_flight if each.work]:
            if each.caller:  # Inside that wait, gloo may copy the result with operators.
                if not any(e is each.caller for e, _ in traceback.walk_stack(sys._getframe())):
                    self._end(each, has_arrived=True)
                continue
            is_met = each.meets(given)
            # On a GPU the program's stream waits, and its thread does not.
            is_queued = is_met and each.outputs[0].is_cuda and not (traits and traits.is_collective)
            if (is_done := is_queued or each.work.is_completed()) or is_met:
                self._end(each, has_arrived=is_done)

    def operator(self, call: LiveCall, proceed: Proceed) -> Any:
        bound = OpCall.bind(call.function, call.args, call.kwargs)
        if bound.traits.exchange is None:
            return self._without_an_exchange(call, bound, proceed)
        place = call.place()
        message = self._message(bound) if bound.traits.peer else None
        known = self._registry.know((call.function, place.line), call, place.line)
        self._runs[known.number] += 1
        if self._runs[known.number] > _MOST_RUNS:
            return proceed()
        self._registry.judged(known, unchecked(Reason.COLLECTIVE))  # Until the ranks have met.
        if not all(is_plain(e) and not storages.is_freed(e) for e in bound.tensors):
            return proceed()
        if bound.traits.peer and message is None:
            return proceed()
        with isolation.isolated():
            share = replace(self._share(bound, place, message), number=known.number)
        result = proceed()
        boxed = result[-1] if isinstance(result, tuple) else result
        is_functional = bool(tensors_in(boxed))
        work = None if is_functional or boxed is None else torch.distributed.Work.unbox(boxed)
        outputs = outputs_of(bound) or tensors_in(result)
        self._meetings.add(share)
        if bound.traits.peer == "dst":
            share.received = share.sent
        elif outputs:
            unseen_runs = self._watch.regions.unseen_runs
            self._in_flight.append(
                _InFlight(share, call.pinned(), bound, outputs, work, unseen_runs, _caller(bound))
            )
            if work is None and not is_functional:  # NCCL has run it on the program's own stream.
                self._end(self._in_flight[-1], has_arrived=True)
        return result

    def forked(self) -> None:
        self._in_flight = []

    def _message(self, call: OpCall) -> tuple[int, ...] | None:
        """Its sender, receiver, tag and number among those. NCCL's may wait for a batch."""
        group, peer, tag = group_of(call), call.given(call.traits.peer or ""), call.given("tag")
        ends = (group.rank(), peer) if call.traits.peer == "dst" else (peer, group.rank())
        self._messages[group.group_name, ends, tag] += 1
        if self._has_lost_count or self._watch.regions.unseen_runs or call.tensors[0].is_cuda:
            return None
        return (*ends, tag, self._messages[group.group_name, ends, tag])

    def _share(self, call: OpCall, place: CallSite, message: tuple[int, ...] | None) -> Share:
        group, exchange = group_of(call), call.traits.exchange
        assert exchange
        ranks = tuple(torch.distributed.get_process_group_ranks(group))
        inputs = inputs_of(call)
        count, root = len(ranks) if exchange.cuts else 1, call.given("root_rank")
        if exchange is Exchange.BROADCAST and root is None:
            root = message[0] if message else call.given("src")
        # A message is a broadcast of which only one rank takes notice.
        sizes = [(each.numel(), each.dtype) for each in inputs]
        number = (message, *sizes) if message else group._get_sequence_number_for_group()
        turn = (os.environ.get("MASTER_PORT"), group.group_name, number, ranks, exchange)
        return Share(
            turn,
            group.rank(),
            len(ranks),
            place,
            self._watch.step,
            ranks=ranks,
            exchange=exchange,
            root=root,
            reduction=_reduction(call.given("reduce_op")),
            sent=_samples(inputs, count, call.given("input_split_sizes")),
            began=time.time(),
            is_contiguous=all(each.is_contiguous() for each in call.tensors),
        )

    def _without_an_exchange(self, call: LiveCall, bound: OpCall, proceed: Proceed) -> Any:
        self._has_lost_count |= bound.traits.peer == "any"
        if bound.traits.has_values:
            self._registry.decline(
                call.name, Level.OPERATOR, unchecked(Reason.COLLECTIVE), call.place
            )
        result = proceed()
        if bound.traits.ends_a_collective:
            given = list(filter(is_plain, bound.tensors))
            for each in [each for each in self._in_flight if each.meets(given)]:
                self._end(each, has_arrived=True)
        return result

    def _end(self, ended: _InFlight, *, has_arrived: bool) -> None:
        self._in_flight = [each for each in self._in_flight if each is not ended]
        is_intact = ended.unseen_runs == self._watch.regions.unseen_runs
        if has_arrived and is_intact and not any(map(storages.is_freed, ended.outputs)):
            share, splits = ended.share, ended.call.given("output_split_sizes")
            count = len(share.ranks) if share.exchange.joins else 1
            with isolation.isolated():
                share.received = _samples(ended.outputs, count, splits)
                only_gives = share.exchange.reduces and share.root not in (None, share.rank)
                only_gives &= bool(ended.caller)  # Otherwise it may have been written to since.
                if only_gives and not storages.is_equal(share.sent[0], share.received[0]):
                    self._leftovers.add(ended.outputs[0], ended.site)


def _caller(call: OpCall) -> FrameType | None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    own = (e for e in frames if e.f_globals is vars(torch.distributed.distributed_c10d))
    return next(own, None) if call.given("async_op") is False else None


def group_of(call: OpCall) -> Any:
    given = call.arguments.get("process_group", call.given("group_name"))
    if isinstance(given, str):
        return vars(torch.distributed.distributed_c10d)["_resolve_process_group"](given)
    is_boxed = isinstance(given, torch.ScriptObject)
    return torch.distributed.ProcessGroup.unbox(given) if is_boxed else given


def _reduction(given: Any) -> str | None:
    if given is None or isinstance(given, str):
        return given and given.upper()
    is_named = hasattr(given, "op")  # Old releases do not tell, and their reductions stay gaps.
    return str(torch.distributed.ReduceOp.RedOpType(given.op()).name) if is_named else None


def inputs_of(call: OpCall) -> list[torch.Tensor]:
    return _arguments(call, "input") or tensors_in(call.given("tensors"))


def outputs_of(call: OpCall) -> list[torch.Tensor]:
    """A functional collective has none among its arguments."""
    return _arguments(call, "out") or tensors_in(call.given("tensors"))


def _arguments(call: OpCall, word: str) -> list[torch.Tensor]:
    return tensors_in([value for name, value in call.arguments.items() if name.startswith(word)])


def _samples(tensors: list[torch.Tensor], count: int, splits: Sequence[int] | None) -> list[Any]:
    """One for each of `count` ranks, or one of all the tensors together."""
    if not tensors:
        return []
    if count == 1:
        return [torch.cat([_sample(each, 0, each.numel()) for each in tensors])]
    if len(tensors) == count:
        return [_sample(each, 0, each.numel()) for each in tensors]
    whole = tensors[0]
    row = whole.numel() // max(len(whole), 1) if splits else 0
    sizes = [each * row for each in splits] if splits else [whole.numel() // count] * count
    return [_sample(whole, sum(sizes[:at]), size) for at, size in enumerate(sizes)]


def _sample(tensor: torch.Tensor, start: int, size: int) -> torch.Tensor:
    """By their logical positions, in whatever layout each rank has them."""
    tensor = tensor.detach()
    if tensor.is_floating_point() and tensor.element_size() == 1:
        tensor = tensor.view(torch.uint8)
    return tensor.take(start + magnitudes.positions(size, _SAMPLED, tensor.device))
