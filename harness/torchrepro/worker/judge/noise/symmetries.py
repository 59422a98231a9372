"""Factorisations whose results are defined only up to signs, phases, a basis or an order."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torchrepro.worker.judge.calls.op_call import OpCall

_EQUAL = 1e-12


def aligned(
    call: OpCall, own: Sequence[torch.Tensor], target: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    """Of the results that are as right as `own`, the nearest to `target`. `out=` gets them too."""
    nearest = _nearest(call, own, target)
    return tuple(map(torch.Tensor.copy_, own, nearest)) if call.written else nearest


def _nearest(
    call: OpCall, own: Sequence[torch.Tensor], target: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    target = [
        theirs.to(mine.dtype).masked_fill(~theirs.isfinite(), 0)
        for mine, theirs in zip(own, target)
    ]
    if [each.shape for each in own] != [each.shape for each in target]:
        return tuple(own)
    if call.traits.symmetry == "eig":
        return _eigenpairs(own, target)
    if not all(each.numel() and each.isfinite().all() for each in own):
        return tuple(own)
    if call.traits.symmetry == "eigh":
        values, vectors = own
        return values, vectors @ _rotation(vectors, target[1], _equal_pairs(values))
    if call.traits.symmetry == "qr":
        q, r = own
        labels = torch.arange(q.shape[-1], device=q.device).clamp(max=r.shape[-1])
        turn = _rotation(q, target[0], labels[:, None] == labels)
        return q @ turn, turn.mH @ r
    u, values, vh = own
    count = values.shape[-1]
    turn = _rotation(u[..., :count], target[0][..., :count], _equal_pairs(values))
    return _turned(u, target[0], turn), values, _turned(vh.mH, target[2].mH, turn).mH.resolve_conj()


def _equal_pairs(values: torch.Tensor) -> torch.Tensor:
    """Vectors of equal values may be any basis of their space."""
    gaps = (values[..., :, None] - values[..., None, :]).abs()
    return gaps <= _EQUAL * values.abs().amax(-1)[..., None, None]


def _rotation(own: torch.Tensor, target: torch.Tensor, may_mix: torch.Tensor) -> torch.Tensor:
    """The unitary matrix that brings `own`'s columns nearest to `target`'s (Procrustes)."""
    overlap = (own.mH @ target) * may_mix
    # The nudge keeps a column that is orthogonal to its target from mixing with other groups.
    overlap = overlap + 1e-9 * torch.eye(own.shape[-1], dtype=own.dtype, device=own.device)
    left, _, right = torch.linalg.svd(overlap)
    rotation: torch.Tensor = (left @ right) * may_mix
    return rotation


def _turned(own: torch.Tensor, target: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
    """The columns beyond `turn`'s only complete the basis, and may be any that do."""
    count = turn.shape[-1]
    rest = own[..., count:]
    if rest.numel():
        everything = torch.ones((), dtype=torch.bool, device=own.device)
        rest = rest @ _rotation(rest, target[..., count:], everything)
    return torch.cat([own[..., :count] @ turn, rest], -1)


def _eigenpairs(
    own: Sequence[torch.Tensor], target: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    values, vectors = own
    if not values.numel():
        return values, vectors
    order = (target[0][..., :, None] - values[..., None, :]).abs().argmin(-1)
    unchanged = torch.arange(values.shape[-1], device=values.device).expand_as(order)
    is_permutation = (order.sort().values == unchanged).all(-1, keepdim=True)
    order = torch.where(is_permutation, order, unchanged)
    vectors = vectors.gather(-1, order[..., None, :].expand_as(vectors))
    phases = (vectors.conj() * target[1]).sum(-2, keepdim=True).sgn()
    return values.gather(-1, order), vectors * torch.where(phases == 0, phases + 1, phases)
