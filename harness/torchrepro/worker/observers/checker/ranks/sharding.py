"""Whether FSDP has reduced each gradient. An in-place change can drop the hook that does so."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch


def unreduced(models: Iterable[torch.nn.Module]) -> int:
    """After a backward pass, how many weights hold a gradient that was due to be reduced."""
    groups = (each for each in _groups(models) if each.reduce_grads)
    whole = (getattr(e, "_unsharded_param", None) for group in groups for e in group.fsdp_params)
    return sum(each is not None and each.grad is not None for each in whole)


def _groups(models: Iterable[torch.nn.Module]) -> Iterator[Any]:
    for model in models:
        for layer in model.modules() if hasattr(type(model), "_get_fsdp_state") else ():
            if hasattr(type(layer), "_get_fsdp_state"):
                state = layer._get_fsdp_state()  # type: ignore[operator]
                several = getattr(state, "_fsdp_param_groups", None)
                yield from filter(None, [state._fsdp_param_group] if several is None else several)
