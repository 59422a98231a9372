"""Replaying the cell's choices in the reference, where they were too close to call.

A ReLU's kink, a rounding to a whole number, the largest of two near values and the sign of a
singular vector can each fall either way, and all that follows then differs by far more than
rounding. A choice is taken over only within the allowance: one that is plainly wrong stays wrong.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from torchrepro.shared.operators.formats import FORMATS
from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.backend import flags
from torchrepro.worker.judge.calls.dispatch import DispatchMode
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import magnitudes, precision
from torchrepro.worker.judge.noise import symmetries
from torchrepro.worker.tensors.trees import tensors_in

Key = tuple[str, tuple[int, ...]]
Run = Callable[[OpCall], Any]


def deciding_arguments(call: OpCall) -> list[str]:
    """The arguments in which the operator's result has jumps."""
    names = call.traits.jumps_in
    if call.arguments.get("rounding_mode"):
        names = ("self", "other")
    elif call.kind is Kind.CAST and is_quantising(call):
        names = ("src",) if call.written else ("self",)
    elif isinstance(other := call.arguments.get("other"), float) and math.isinf(other):
        names = ()  # Nothing finite is near an infinity.
    values = ((name, call.arguments.get(name)) for name in names)
    return [n for n, v in values if isinstance(v, torch.Tensor) and v.is_floating_point()]


def is_quantising(cast: OpCall) -> bool:
    """Whether a cast is to whole numbers or to float8, and so is meant to change values."""
    target = cast.arguments.get("dtype") or cast.tensors[0].dtype
    return not precision.is_float(target) or FORMATS[precision.of_dtype(target)].bits == 8


def picks_indices(call: OpCall) -> bool:
    if call.written or call.operator.is_foreach:
        return False
    has_axis = "dim" in call.operator.parameters
    return bool(call.traits.picks and (has_axis or call.traits.rank))


def is_choice(call: OpCall) -> bool:
    return bool(deciding_arguments(call) or picks_indices(call) or call.traits.symmetry)


def _key(call: OpCall) -> Key:
    return call.name, tuple(call.tensors[0].shape)


@dataclass
class Choices:
    """What one run of the cell chose, and which operators it ran."""

    seen: dict[Key, list[list[torch.Tensor]]] = field(default_factory=dict)
    operators: set[tuple[str, str]] = field(default_factory=set)

    def note(self, call: OpCall, run: Callable[[], Any]) -> Any:
        """`run` gives the call's result."""
        self.operators |= operator_and_format(call)
        if not is_choice(call):
            return run()
        kept = [call.arguments[name].to("cpu", copy=True) for name in deciding_arguments(call)]
        result = run()
        if not kept:
            returned = tensors_in(result)
            wanted = returned[-1:] if picks_indices(call) else returned
            kept = [each.to("cpu", copy=True) for each in wanted]
        self.seen.setdefault(_key(call), []).append(kept)
        return result


def operator_and_format(call: OpCall) -> set[tuple[str, str]]:
    """For an operator that does more than simple arithmetic."""
    if call.kind in (Kind.FUNCTION, Kind.PRODUCT, Kind.GENERAL) and (floats := call.floats):
        return {(call.name, precision.of_dtype(floats[0].dtype))}
    return set()


class ChoiceRecorder(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.choices = Choices()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with flags.uncompiled(), self:  # Compiled code would not show its operators.
            yield

    def handle(self, call: OpCall) -> Any:
        return self.choices.note(call, call.run)


class ChoiceReplayer:
    """Runs the operators that choose. `lanes` holds such a call once for each lane."""

    def __init__(self, choices: Choices, strength: float, *, is_trusted: bool) -> None:
        """A record is not trusted if the run that it came from differs from the judged one."""
        self.has_changed_a_choice = False
        self._queues = {key: collections.deque(each) for key, each in choices.seen.items()}
        self._strength = strength
        self._is_trusted = is_trusted

    def decide(
        self, call: OpCall, lanes: list[OpCall], limit: float, run: Run
    ) -> tuple[list[Any], float]:
        """Each lane's result, and the share of near ties that may have fallen otherwise.

        `limit` is the fixed limit for the precision of the call's inputs, or 0 if they are exact.
        """
        queue = self._queues.get(_key(call))
        device = lanes[0].tensors[0].device
        seen = [each.to(device) for each in queue.popleft()] if queue else None
        if call.traits.symmetry:
            results = [run(each) for each in lanes]
            if seen:
                results[0] = symmetries.aligned(call, results[0], seen)
            followers = (symmetries.aligned(call, each, results[0]) for each in results[1:])
            return [results[0], *followers], 0.0 if seen else 1.0
        if picks_indices(call):
            return self._pick(lanes, seen, limit, run)
        return self._jump(lanes, deciding_arguments(call), seen, limit, run)

    def _nearness(self, lanes: list[torch.Tensor], limit: float) -> torch.Tensor:
        """How far from the first lane's values a sound run's may lie."""
        own = lanes[0].double()
        if not limit or not own.numel():
            return torch.zeros_like(own)
        size = magnitudes.finite_size(own).add_(magnitudes.typical(own) or 1e-300)
        if len(lanes) == 1:
            return size.mul_(limit)
        spread = torch.zeros_like(own)
        for lane in lanes[1:]:
            torch.maximum(spread, magnitudes.finite_size(lane - own), out=spread)
        # The furthest that any element went stands for all: one that a ReLU cut off shows nothing.
        furthest = spread.div_(size).max().item() / self._strength
        return size.mul_(max(2 * furthest, limit / 4))

    def _jump(
        self,
        lanes: list[OpCall],
        names: list[str],
        seen: list[torch.Tensor] | None,
        limit: float,
        run: Run,
    ) -> tuple[list[Any], float]:
        if _casts_whole_numbers(lanes, names[0]):
            return [run(each) for each in lanes], 0.0
        own = {name: lanes[0].arguments[name] for name in names}
        near = {n: self._nearness([each.arguments[n] for each in lanes], limit) for n in names}
        if seen and [each.shape for each in seen] != [each.shape for each in own.values()]:
            seen = None
        ties = 0.0
        if limit and not (seen and self._is_trusted):
            ties = _share_at_a_jump(lanes[0], names[0], near[names[0]], run)
        if not seen or not limit:
            return [run(each) for each in lanes], ties
        decided = {}
        for name, theirs in zip(names, seen):
            theirs = theirs.double()
            decided[name] = torch.where((theirs - own[name]).abs() <= near[name], theirs, own[name])
        self.has_changed_a_choice = self.has_changed_a_choice or any(
            not torch.equal(decided[name].sign(), own[name].sign()) for name in names
        )
        # A truncating division also rounds its own quotient, which only the other lanes can show.
        count = 1 if lanes[0].arguments.get("rounding_mode") == "trunc" else len(lanes)
        for lane in lanes[:count]:
            for name in set(names).intersection(lane.written_names):
                lane.arguments[name].copy_(decided[name])
        read = {k: v for k, v in decided.items() if k not in lanes[0].written_names}
        return [*(run(e.changed(read)) for e in lanes[:count]), *map(run, lanes[count:])], ties

    def _pick(
        self, lanes: list[OpCall], seen: list[torch.Tensor] | None, limit: float, run: Run
    ) -> tuple[list[Any], float]:
        call, inputs = lanes[0], [each.arguments["self"] for each in lanes]
        result = run(call)
        chosen = tensors_in(result)[-1]
        if not inputs[0].dim() or not chosen.numel():
            return [result, *map(run, lanes[1:])], 0.0
        near = self._nearness(inputs, limit)
        ties = 0.0
        if not (seen and self._is_trusted):
            ties = _share_of_near_picks(call, chosen, near, run)
        if seen and seen[0].shape == chosen.shape and not torch.equal(seen[0], chosen):
            chosen = _accepted_indices(call, chosen, seen[0], near)
            self.has_changed_a_choice = True
        if isinstance(result, torch.Tensor):
            return [chosen], ties
        return [(_picked(call, each, chosen), chosen) for each in inputs], ties


def _casts_whole_numbers(lanes: list[OpCall], name: str) -> bool:
    """What `floor` or `ceil` gave lies at the jumps of a cast, but no rounding can move it."""
    first, *others = (each.arguments[name] for each in lanes)
    if lanes[0].kind is not Kind.CAST or not others:
        return False
    return all(torch.equal(first.round(), each) for each in (first, *others))


def _share_at_a_jump(call: OpCall, name: str, near: torch.Tensor, run: Run) -> float:
    """A smooth result lies midway between those on either side of it, and a jump does not."""
    copies = (call.mapped(torch.clone) for _ in range(3))
    shifted = (
        c.changed({name: call.arguments[name] + s * near}) for s, c in zip((-1, 0, 1), copies)
    )
    below, middle, above = (tensors_in(run(each))[-1].double() for each in shifted)
    if not below.shape == middle.shape == above.shape:
        return 1.0
    bend = (below + above - 2 * middle).abs()
    jumps = bend > 0.25 * (above - below).abs() + 1e-9 * middle.abs()
    return jumps.double().mean().item() if jumps.numel() else 0.0


def _share_of_near_picks(call: OpCall, own: torch.Tensor, near: torch.Tensor, run: Run) -> float:
    x = call.arguments["self"].double()
    differs = torch.zeros_like(own, dtype=torch.bool)
    signs = torch.Generator().manual_seed(0)
    for _ in range(4):
        drawn = torch.randint(2, x.shape, generator=signs, device="cpu")
        shift = near * (drawn.to(x.device) * 2 - 1)
        for moved in (x + shift, x - shift):
            other = tensors_in(run(call.changed({"self": moved})))[-1]
            # Of exactly equal values, every kernel but a sort takes the first.
            is_other = _picked(call, x, other) != _picked(call, x, own)
            differs |= (other != own) if call.traits.picks == "an order" else is_other
    return differs.double().mean().item()


def _axis(call: OpCall) -> int | None:
    axis: int | None = call.given("dim")
    return axis


def _picked(call: OpCall, x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    if rank := call.traits.rank:
        return x.flatten(-rank).gather(-1, indices.flatten(-rank)).view(indices.shape)
    axis = _axis(call)
    if axis is None:
        return x.take(indices)
    if indices.dim() < x.dim():
        return x.gather(axis, indices.unsqueeze(axis)).squeeze(axis)
    return x.gather(axis, indices)


def _accepted_indices(
    call: OpCall, own: torch.Tensor, theirs: torch.Tensor, near: torch.Tensor
) -> torch.Tensor:
    x, axis = call.arguments["self"], _axis(call)
    try:
        values = [_picked(call, x, each).double() for each in (own, theirs)]
    except (RuntimeError, IndexError):  # An index is out of range.
        return own
    reach = _picked(call, near, own) + _picked(call, near, theirs)
    if call.traits.picks == "an order" and call.arguments.get("sorted") is False:
        values = [each.sort(axis).values for each in values]  # type: ignore[arg-type]
    gap = (values[0] - values[1]).abs().masked_fill_(values[0] == values[1], 0)
    # Of exactly equal values, some operators promise the first.
    is_promised = call.traits.picks == "the first" or call.arguments.get("stable")
    accepted = (gap < reach if is_promised else gap <= reach) | (theirs == own)
    if call.traits.picks == "the commonest":  # Any of the commonest values is right.
        assert axis is not None
        kept = (each if each.dim() == x.dim() else each.unsqueeze(axis) for each in values)
        counts = [(x == each).sum(axis).view(own.shape) for each in kept]
        accepted |= counts[0] == counts[1]
    if call.traits.picks == "an order":
        assert axis is not None
        is_distinct = (theirs.sort(axis).values.diff(dim=axis) != 0).all(axis, keepdim=True)
        accepted = accepted.all(axis, keepdim=True) & is_distinct
    return torch.where(accepted, theirs, own)
