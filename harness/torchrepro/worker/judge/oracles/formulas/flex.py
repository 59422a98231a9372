"""`flex_attention` with its whole matrix of scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torchrepro.worker.backend import flags


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Callable[..., Any],
    block_mask: Sequence[Any],
    scale: float,
    options: Mapping[str, Any],
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[torch.Tensor, ...]:
    """With the logarithm of each row's sum and its largest score, both to the base 2."""
    narrow = flags.autocast(query.device.type)
    dtype = getattr(torch, narrow) if narrow and query.dtype is not torch.float64 else query.dtype
    wide, groups = torch.promote_types(dtype, torch.float32), query.shape[1] // key.shape[1]
    query, key, value = (each.to(dtype).to(wide) for each in (query, key, value))
    key, value = (each.repeat_interleave(groups, 1) for each in (key, value))
    with torch.autocast(query.device.type, enabled=False):
        scores = query @ key.mT * scale
        if dtype is not wide:  # The backward kernel rounds their gradient to multiply with it.
            rounded = scores.to(dtype).to(wide)
            scores = scores.detach() + (rounded - rounded.detach())
        at = [torch.arange(each, device=query.device) for each in scores.shape]
        with torch._C._EnableTorchFunction(), _IndexingByTensors():
            is_kept = _everywhere(lambda *e: block_mask[-1](*e, *mask_buffers), 0)(*at)
            scores = _everywhere(lambda *e: score_mod(*e, *score_buffers), 1)(scores, *at)
        partial, full = _blocks(block_mask, at)
        scores = torch.where(full | (partial & is_kept), scores.to(wide), -math.inf)
        is_empty = (scores == -math.inf).all(-1, keepdim=True)
        safe = scores.masked_fill(is_empty, 0)
        weights = safe.softmax(-1).masked_fill(is_empty, 0).to(dtype).to(wide)
        sums = safe.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)
        unit = 1 if options.get("BACKEND") == "FLASH" else math.log(2)
        return (weights @ value).to(dtype), sums / unit, scores.detach().amax(-1) / unit


def _everywhere(function: Callable[..., Any], scores: int) -> Callable[..., Any]:
    """Of a function of so many scores and a batch, a head, a query's place and a key's."""
    for axis in reversed(range(4)):
        axes = [0] * scores + [0 if each == axis else None for each in range(4)]
        function = torch.vmap(function, tuple(axes))
    return function


def _blocks(block_mask: Sequence[Any], at: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Where a kernel asks `mask_mod`, and where it need not. It skips every other block."""
    counts, lists, full_counts, full_lists, *_ = (e for e in block_mask if not isinstance(e, int))
    rows, columns = at[2] // block_mask[-3], at[3] // block_mask[-2]

    def listed(count: torch.Tensor | None, blocks: torch.Tensor) -> torch.Tensor:
        if count is None:
            return torch.zeros((), dtype=torch.bool, device=rows.device)
        is_valid = torch.arange(blocks.shape[-1], device=rows.device) < count[..., None]
        every = torch.arange(-(-len(columns) // block_mask[-2]), device=rows.device)
        dense = ((blocks[..., None] == every) & is_valid[..., None]).any(-2)
        return dense[at[0] % dense.shape[0]][:, at[1] % dense.shape[1]][:, :, rows][..., columns]

    return [listed(counts, lists), listed(full_counts, full_lists)]


class _IndexingByTensors(torch.overrides.TorchFunctionMode):
    """Under `vmap` each index has no axis, and Python's indexing would ask for its value."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args[1] if func is torch.Tensor.__getitem__ else ()
        given = given if isinstance(given, tuple) else (given,)
        if not any(isinstance(each, torch.Tensor) for each in given):
            return func(*args, **(kwargs or {}))
        as_tensor = functools.partial(torch.as_tensor, device=args[0].device)
        return torch.ops.aten.index(args[0], [as_tensor(each) for each in given])
