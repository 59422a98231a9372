"""Cutting a call and its results into parts that can be judged one by one."""

from __future__ import annotations

import collections
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torchrepro.shared.operators.traits import Family
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.calls.operator_results import Results
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.trees import tensors_in

Part = tuple[OpCall, Results]
Axes = dict[str, int]


def length_of_lists(call: OpCall) -> int:
    """For a call that does the same to each tensor of its lists; else 0."""
    if not call.operator.is_foreach and call.traits.family is not Family.OPTIMIZER:
        return 0
    return max(len(each) for each in call.arguments.values() if isinstance(each, (list, tuple)))


def of_lists(call: OpCall, got: Results, start: int, stop: int) -> Part:
    cut = {
        name: value[start:stop]
        for name, value in call.arguments.items()
        if isinstance(value, (list, tuple)) or name == "scalars"
    }
    return call.changed(cut), {name: value[start:stop] for name, value in got.items()}


def without_repeats(live: OpCall, call: OpCall, got: Results) -> Part:
    """A tied weight stands twice in a list, and torch leaves the order of its updates open."""
    written = live.arguments[live.written_names[0]] if live.written_names else ()
    if len(written if length_of_lists(live) else ()) < 2:
        return call, got
    places = [(storages.identity(each), each.storage_offset()) for each in written]
    counts = collections.Counter(places)
    if len(counts) == len(places):
        return call, got
    parts = [of_lists(call, got, at, at + 1) for at, e in enumerate(places) if counts[e] == 1]
    lists = [name for name, value in call.arguments.items() if isinstance(value, (list, tuple))]
    cut = {name: [each for own, _ in parts for each in own.arguments[name]] for name in lists}
    return call.changed(cut), {name: [e for _, own in parts for e in own[name]] for name in got}


def groups(sizes: Sequence[int], most: int) -> Iterator[tuple[int, int]]:
    """Runs of `sizes` that add up to at most `most`, or that are a single one."""
    start = total = 0
    for place, size in enumerate(sizes):
        if total + size > most and place > start:
            yield start, place
            start, total = place, 0
        total += size
    yield start, len(sizes)


def halves(call: OpCall, got: Results) -> list[Part] | None:
    """None if the operator is not known to treat the parts of any axis apart."""
    results = tensors_in(list(got.values()))
    for axis, axes in _axes(call, results[0]):
        size = results[0].shape[axis]
        if size > 1 and all(e.dim() > axis and e.shape[axis] == size for e in results):
            spans = ((0, size // 2), (size // 2, size - size // 2))
            return [_part(call, got, axis, axes, size, span) for span in spans]
    return None


def _part(
    call: OpCall, got: Results, axis: int, axes: Axes, size: int, span: tuple[int, int]
) -> Part:
    def cut(
        value: torch.Tensor | list[torch.Tensor], along: int
    ) -> torch.Tensor | list[torch.Tensor]:
        if isinstance(value, (list, tuple)):
            return [cut(each, along) for each in value]  # type: ignore[misc]
        is_broadcast = not -value.dim() <= along < value.dim() or value.shape[along] != size
        return value if is_broadcast else value.narrow(along, *span)

    given: dict[str, Any] = {name: cut(call.arguments[name], along) for name, along in axes.items()}
    for name in {"input_size"}.intersection(call.arguments):
        given[name] = [span[1], *call.arguments[name][1:]]
    return call.changed(given), {name: cut(value, axis) for name, value in got.items()}


def _axes(call: OpCall, result: torch.Tensor) -> Iterator[tuple[int, Axes]]:
    """Each axis of the results that can be cut, with the arguments' axes that go with it."""
    given, rank, split = call.arguments, result.dim(), call.traits.split
    names = [name for name, value in given.items() if tensors_in(value)]

    def aligned(axis: int) -> tuple[int, Axes]:
        return axis, dict.fromkeys(names, axis - rank)

    if call.traits.is_pointwise:
        yield from map(aligned, sorted(range(rank), key=lambda axis: -result.shape[axis]))
    elif split == "slices" and rank:
        yield from (aligned(axis) for axis in range(rank) if axis != given["dim"] % rank)
    elif split == "factors":
        left, right = [name for name in names if name != "out"][-2:]
        ways = [(0, right), (1, left)]
        for axis, whole in sorted(ways, key=lambda way: given[way[1]].numel()):
            yield axis, {name: axis - 2 for name in names if name != whole}
    elif split == "input" and rank > len(given.get("normalized_shape", ())):
        yield 0, {"input": 0}
    elif split == "samples":
        ranked = [name for name in names if given[name].dim() >= 3]
        yield 0, {name: 0 for name in ranked if given[name].dim() >= rank - 1}
        if "query" in given and given["query"].shape[1] == given["key"].shape[1]:
            yield 1, dict.fromkeys(ranked, 1)


def item_to_sample(call: OpCall, sampler: random.Random) -> int | None:
    """A place in the lists of an update, unless what is written there shares its memory."""
    if not call.written or call.operator.function._schema.returns or length_of_lists(call) < 2:
        return None
    at = sampler.randrange(length_of_lists(call))
    counts = collections.Counter(map(storages.identity, call.tensors))
    own = of_lists(call, {}, at, at + 1)[0].written
    return at if all(counts[storages.identity(each)] == 1 for each in own) else None
