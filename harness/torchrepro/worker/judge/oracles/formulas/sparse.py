"""The operators that only sparse tensors have, on dense ones.

Each takes a mask of the elements that the last sparse argument stores, and then the arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *args, **kwargs: function(*args, **kwargs)


def _among_the_stored(function: Callable[..., Any]) -> Callable[..., Any]:
    def form(stored: torch.Tensor, x: torch.Tensor, dim: int, *_: Any) -> Any:
        is_read = stored | ~stored.any(dim, keepdim=True)
        return function(x.masked_fill(~is_read, -math.inf), dim).masked_fill(~stored, 0)

    return form


FORMS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("_sparse_addmm", "sspaddmm"), _plain(torch.addmm)),
    **dict.fromkeys(("_sparse_sparse_matmul", "hspmm"), _plain(torch.mm)),
    **dict.fromkeys(("_sparse_sum", "_sparse_csr_sum"), _plain(torch.sum)),
    "native_norm": _plain(torch.linalg.vector_norm),
    "sparse_mask": lambda stored, x, _: x.masked_fill(~stored, 0),
    "sparse_sampled_addmm": lambda stored, x, left, right, beta=1, alpha=1: (
        beta * x + alpha * (left @ right)
    ).masked_fill(~stored, 0),
    "_sparse_softmax": _among_the_stored(torch.softmax),
    "_sparse_log_softmax": _among_the_stored(torch.log_softmax),
    "_sparse_softmax_backward_data": lambda _, upstream, y, dim, x: (
        y * (upstream - (upstream * y).sum(dim, keepdim=True))
    ),
}
