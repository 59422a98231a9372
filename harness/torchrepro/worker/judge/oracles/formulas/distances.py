"""The gradient of a maximum norm's distances. Its kernel looks for the saved distance among the
differences, and a float64 run would never find one that was rounded."""

from __future__ import annotations

import torch

from torchrepro.worker.judge.calls.op_call import OpCall


def compute(call: OpCall) -> torch.Tensor:
    upstream, points, *others, _ = call.tensors
    if not upstream.numel():
        return torch.zeros_like(points)
    if others:
        return _shares(upstream, points.unsqueeze(-2) - others[0].unsqueeze(-3)).sum(-2)
    first, second = torch.triu_indices(len(points), len(points), 1, device=points.device)
    shares = _shares(upstream, points[first] - points[second])
    return torch.zeros_like(points).index_add(0, first, shares).index_add(0, second, -shares)


def _shares(upstream: torch.Tensor, differences: torch.Tensor) -> torch.Tensor:
    sizes = differences.abs()
    is_largest = sizes == sizes.amax(-1, keepdim=True)
    return upstream.reshape(*differences.shape[:-1], 1) * differences.sign() * is_largest
