"""https://github.com/pytorch/pytorch/issues/198031

Inductor removes the clone that keeps a mutating custom operator's source apart from its
destination.
"""

import sys

import torch


@torch.library.custom_op("beam::reorder", mutates_args=("dst",))
def reorder(src: torch.Tensor, order: torch.Tensor, dst: torch.Tensor) -> None:
    for row, parent in enumerate(order.tolist()):
        dst[row] = src[parent]


def advance(cache, order):
    before = cache.clone()
    reorder(before, order, cache)
    return cache.tanh().sum(1)


torch.manual_seed(0)
start, order = torch.randn(4, 8), torch.tensor([2, 0, 1, 0])
cache = start.clone()
scores = torch.compile(advance)(cache, order)

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(scores, advance(start.clone(), order), atol=1e-4) else "FAULT")
else:
    print(scores.tolist())
