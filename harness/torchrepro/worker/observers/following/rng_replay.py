"""Giving the follower what the lead drew at random, or chose where the choice is free."""

from __future__ import annotations

import torch

from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.noise import symmetries
from torchrepro.worker.observers.following import tensors


def identity(call: OpCall, results: list[torch.Tensor]) -> tuple[object, ...]:
    """What two draws must share. Releases merge leading axes, such as batch and heads, at will."""
    shapes = tuple((each.numel(), *each.shape[-2:]) for each in results)
    # A mask is replayed whatever its probability, since the scaling that follows shows a change.
    values = () if call.traits.draws_mask else call.arguments.values()
    return call.name, shapes, tuple(f"{e:.6g}" for e in values if type(e) in (int, float))


def replay(call: OpCall, own: list[torch.Tensor], theirs: list[torch.Tensor]) -> None:
    theirs = [each.view(mine.shape) for mine, each in zip(own, theirs)]
    if call.traits.draws_mask and len(own) == 2 and call.arguments.get("train") is not False:
        kept = 1 - call.arguments["p"]
        theirs[0] = call.arguments["input"] * theirs[1] * (1 / kept if kept else 0.0)
    for mine, each in zip(own, theirs):
        tensors.overwrite(mine, each)


def is_free_choice(call: OpCall) -> bool:
    """The order of equal values and the sign of a singular vector are left open by torch."""
    is_order = call.traits.picks == "an order" and not call.arguments.get("stable")
    return bool(call.traits.symmetry) or (is_order and not call.written)


def choose(call: OpCall, own: list[torch.Tensor], theirs: list[torch.Tensor]) -> None:
    """Of the results that are as right as `own`, take the nearest to `theirs`."""
    if [each.shape for each in own] != [each.shape for each in theirs]:
        return
    if call.traits.symmetry:
        wide = [each.to(precision.widest(each.dtype)) for each in own]
        chosen = list(symmetries.aligned(call, wide, theirs))
    else:
        source, axis = call.tensors[0], call.arguments.get("dim", -1)
        if not source.dim() or not own[1].numel() or theirs[1].max() >= source.shape[axis]:
            return
        chosen = [source.gather(axis, theirs[1]), theirs[1]]
        values = [chosen[0], own[0]]
        if call.arguments.get("sorted") is False:
            values = [each.sort(axis).values for each in values]
        if not torch.equal(*values):
            return
    for mine, each in zip(own, chosen):
        tensors.overwrite(mine, each)
