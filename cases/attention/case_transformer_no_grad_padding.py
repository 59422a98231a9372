from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/132136",
    family="attention",
    symptom="y off by",
    differs=(
        "It is arguably a usage trap: the decoder reads padded positions, which the fast path "
        "zeroes."
    ),
    workaround="Pass the padding mask as memory_key_padding_mask too.",
    variants={"reported": {}, "with_grad": {"with_grad": True}},
)
def transformer_no_grad_padding(make: Make, *, layers: int = 2, with_grad: bool = False) -> Step:
    """A Transformer in eval with a padded source, whose output changes under no_grad."""
    model = nn.Transformer(8, 2, layers, layers, 8, dropout=0.0, batch_first=True)
    model = make.module(model).eval()
    source, target = make.randn(1, 2, 8), make.randn(1, 3, 8)
    padding = make.tensor([[False, True]])

    def step() -> dict[str, torch.Tensor]:
        with torch.set_grad_enabled(with_grad or make.is_reference):
            return {"y": model(source, target, src_key_padding_mask=padding)}

    return step
