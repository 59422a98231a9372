"""An operator on DTensors must give what it gives on the whole tensors.

Each rank notes its shards of a small call's arguments and results, which are put together later.
"""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.operators.formats import FORMATS
from torchrepro.shared.operators.traits import Family, Kind
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.calls import operator_results
from torchrepro.worker.judge.calls.op_call import OpCall, describe
from torchrepro.worker.judge.compare import magnitudes, precision
from torchrepro.worker.judge.noise import choices
from torchrepro.worker.observers.checker.examining import of_a_combination
from torchrepro.worker.observers.checker.ranks.agreements import differ
from torchrepro.worker.observers.checker.ranks.meetings import Meetings, Note
from torchrepro.worker.observers.checker.registry import CallRegistry
from torchrepro.worker.ops import functions, judging
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import as_real, is_plain
from torchrepro.worker.tensors.trees import map_leaves, tensors_in
from torchrepro.worker.watch.observer import LiveCall, Proceed
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

_MOST_IN_A_CALL, _MOST_IN_ALL = 1 << 20, 1 << 25
_UNMET = unchecked(Reason.PARTS_ONLY, "not every rank noted it")
_APART = unchecked(Reason.NOT_PLAIN, "DTensors whose shards make no whole call")
_SEQUENCE = 2
"""The axis whose shards context-parallel attention holds in an order of its own."""


class _Shard(NamedTuple):
    local: torch.Tensor
    placements: tuple[Any, ...]
    """For each axis of the mesh: the axis that it cuts, a pending reduction, or None."""


class _Diverged(Exception):
    """Replicas that are not the same."""


@dataclass
class _ShardedCall(Note):
    operator: str = ""
    mesh: tuple[int, ...] = ()
    arguments: Any = None
    """As `OpCall` has them, with a placeholder for each tensor."""
    given: list[_Shard] = field(default_factory=list)
    results: list[_Shard] = field(default_factory=list)
    is_on_a_gpu: bool = False

    def judge(self, all_ranks: Sequence[Any]) -> Judgement | None:
        ranks = sorted(all_ranks, key=lambda each: each.rank)
        if [each.rank for each in ranks] != list(range(self.size)):
            return None
        if any(str(each.arguments) != str(self.arguments) for each in ranks):
            return _APART
        found = judging.safely(lambda: self._on_whole_tensors(ranks))
        return found if found is _APART else of_a_combination(found)

    def _on_whole_tensors(self, ranks: Sequence[_ShardedCall]) -> Judgement:
        try:
            given = [_whole(each, self.mesh, None) for each in zip(*(e.given for e in ranks))]
        except _Diverged:
            return _wrong("an argument that counts as replicated differs between ranks")
        except RuntimeError:
            return _APART
        blank = OpCall(describe(functions.resolve(self.operator)), *self.arguments)

        def reference(*tensors: torch.Tensor) -> list[torch.Tensor]:
            supply = iter(tensors)
            call = blank.mapped(lambda _: next(supply).clone())
            return [each.clone() for each in _results(call, call.run())]

        shards = list(zip(*(each.results for each in ranks)))
        try:
            got = [_whole(each, self.mesh, self.rank) for each in shards]
        except RuntimeError:
            return _wrong("its shards do not fit together")
        found = judging.judge_outputs(reference, given, {}, got)
        is_near = map(self._is_near, got, reference(*given), shards)
        return (
            _wrong(found.extent)
            if found.outcome.failed and not all(is_near)
            else Judgement(Outcome.PASS)
        )

    def _is_near(self, got: torch.Tensor, right: torch.Tensor, shards: Sequence[_Shard]) -> bool:
        """Each rank rounds its own term of a sum, and terms may be far larger than their sum."""
        if got.shape != right.shape or not precision.is_float(got.dtype):
            return storages.is_equal(got, right)
        stored = precision.of_dtype(got.dtype)
        limit = FORMATS["tf32" if self.is_on_a_gpu and stored == "float32" else stored].limit
        size = max(magnitudes.rms(as_real(e)) for e in (right, *(each.local for each in shards)))
        is_alike = torch.equal(got.isfinite(), right.isfinite())
        return is_alike and magnitudes.rms(as_real(got - right)) <= limit * size


class ShardedCalls:
    def __init__(self, watch: Watch, registry: CallRegistry, meetings: Meetings) -> None:
        self._watch, self._registry, self._meetings = watch, registry, meetings
        self._noted: set[Hashable] = set()
        self._runs: Counter[Hashable] = Counter()
        self._elements = 0

    def operator(self, call: LiveCall, proceed: Proceed) -> Any:
        return self._note(call, OpCall.bind(call.function, call.args, call.kwargs), proceed)

    def redistribute(self, call: LiveCall, proceed: Proceed) -> Any:
        """It is no operator, and owes a copy of the whole tensor."""
        bound = OpCall.bind(torch.ops.aten.clone.default, call.args[:1], {})
        return proceed() if call.kwargs.get("forward_dtype") else self._note(call, bound, proceed)

    def _note(self, call: LiveCall, bound: OpCall, proceed: Proceed) -> Any:
        """Only a call's first run is noted, and only until a rank may have passed over one."""
        is_due = not self._watch.regions.unseen_runs and self._elements < _MOST_IN_ALL
        if not (is_due and _has_one_result(bound)):
            return proceed()
        meshes = [each.device_mesh for each in bound.tensors if hasattr(each, "device_mesh")]
        mesh, place, size = meshes[0], call.place(), sum(each.numel() for each in bound.tensors)
        if mesh.get_coordinate() is None or any(each != mesh for each in meshes):
            return proceed()
        # Ranks that disagree about a tensor's shape must still meet, so shapes have no part in it.
        line = (call.name, place.line)
        self._runs[line] += 1
        turn = (os.environ.get("MASTER_PORT"), line, self._runs[line])
        key = (line, str(map_leaves(_outline, [*call.args, *call.kwargs.items()])))
        if key in self._noted or size > _MOST_IN_A_CALL:
            return proceed()
        self._noted.add(key)
        given = _shards(bound.tensors, mesh)
        result = proceed()
        results = given and _shards(_results(bound, result), mesh)
        if not (given and results and _can_be_judged(bound, given)):
            return result
        with isolation.isolated():
            ranks = tuple(mesh.mesh.flatten().tolist())
            blank = bound.mapped(lambda _: torch.empty(0, device="cpu")).arguments
        known = self._registry.know(key, call)
        self._registry.judged(known, _UNMET)
        self._elements += size + sum(each.local.numel() for each in results)
        note = _ShardedCall(
            (turn, ranks),
            ranks.index(mesh.get_rank()),
            len(ranks),
            place,
            self._watch.step,
            known.number,
            functions.path_of(bound.operator.function) or "",
            tuple(mesh.shape),
            (map_leaves(_on_the_host, blank), bound.positional),
            given,
            results,
            mesh.device_type == "cuda",
        )
        self._meetings.add(note)
        return result


def _has_one_result(call: OpCall) -> bool:
    """Whether its arguments' values settle what it gives."""
    traits = call.traits
    is_open = (
        traits.symmetry or traits.has_open_order or traits.reads_layout or traits.updates_its_state
    )
    is_drawn = call.kind is Kind.RANDOM or call.draws_dropout
    return call.operator.is_aten and traits.has_values and not (is_open or is_drawn)


def _can_be_judged(call: OpCall, given: list[_Shard]) -> bool:
    placements = {placement for each in given for placement in each.placements}
    if call.traits.family is Family.ATTENTION and _SEQUENCE in placements:
        return False
    # `loss_parallel` moves one backward operator's work into another.
    dispatcher = next(e._op_dispatcher for e in call.tensors if hasattr(e, "placements"))  # type: ignore[attr-defined]
    if call.traits.is_backward and call.operator.function in dispatcher._custom_op_handlers:
        return False
    # A sum that is rounded in another order may fall on the other side of a jump.
    return not (choices.deciding_arguments(call) and any(isinstance(e, str) for e in placements))


def _results(call: OpCall, returned: Any) -> list[torch.Tensor]:
    """Without the indices of values that may be tied, unless torch promises the first."""
    found = tensors_in(operator_results.named(call, returned))
    return found[:1] if call.traits.picks not in (None, "the first") else found


def _shards(tensors: list[Any], mesh: Any) -> list[_Shard] | None:
    """None if one is still on its way, or lies in a way of its own."""
    found = []
    for each in tensors:
        local = getattr(each, "_local_tensor", each)
        local = local.elem if getattr(local, "completed", False) else local
        given = getattr(each, "placements", [None] * mesh.ndim)
        placements = tuple(map(_placement, given))
        if not is_plain(local) or storages.is_freed(local) or NotImplemented in placements:
            return None
        with isolation.isolated():
            found.append(_Shard(local.detach().clone(), placements))
    return found


def _placement(given: Any) -> Any:
    kind = type(given).__name__
    if kind == "Partial" and given.reduce_op in _REDUCTIONS:
        return given.reduce_op
    return (
        given.dim
        if kind == "Shard"
        else None
        if kind in ("Replicate", "NoneType")
        else NotImplemented
    )


def _outline(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.dtype, str(getattr(value, "placements", ""))
    is_told = isinstance(value, (int, str, torch.Size)) or hasattr(value, "is_shard")
    return str(value) if is_told else type(value).__name__


def _on_the_host(value: Any) -> Any:
    if isinstance(value, torch.memory_format):  # It changes no value, and cannot be pickled.
        return None
    return torch.device("cpu") if isinstance(value, torch.device) else value


_REDUCTIONS = {
    "sum": functools.partial(torch.sum, dim=0),
    "avg": functools.partial(torch.mean, dim=0),
    "max": functools.partial(torch.amax, dim=0),
    "min": functools.partial(torch.amin, dim=0),
    "product": functools.partial(torch.prod, dim=0),
}


def _whole(shards: Sequence[_Shard], mesh: tuple[int, ...], rank: int | None) -> torch.Tensor:
    """Of replicas it takes that of `rank`. With no rank, they must be equal."""
    parts, placements = [each.local for each in shards], shards[0].placements
    for size, placement in reversed(list(zip(mesh, placements))):
        groups = [parts[at : at + size] for at in range(0, len(parts), size)]
        if isinstance(placement, int):
            parts = [
                torch.cat([e for e in own if e.numel()] or own[:1], placement) for own in groups
            ]
        elif placement:
            parts = [_REDUCTIONS[placement](torch.stack(own)).to(own[0].dtype) for own in groups]
        elif rank is None and any(differ(each, own[0]) for own in groups for each in own):
            raise _Diverged
        else:
            parts = [own[(rank or 0) % size] for own in groups]
        rank = rank and rank // size
    return parts[0]


def _wrong(detail: str) -> Judgement:
    return Judgement(Outcome.WRONG, detail=detail, relation=Relation.SHARDED)
