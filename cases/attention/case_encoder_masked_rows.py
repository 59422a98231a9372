from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/190486",
    family="attention",
    symptom="y has NaN",
    differs="One layer is called directly.",
    workaround="Call torch.backends.mha.set_fastpath_enabled(False).",
    min_torch="2.5",  # From then on, attention gives zeros for a row with no key.
    variants={"reported": {}, "padding_3": {"padded": 3}},
)
def encoder_masked_rows(make: Make, *, length: int = 16, window: int = 4, padded: int = 12) -> Step:
    """An encoder layer in eval with a banded mask and padding so deep that some rows see no key."""
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True, norm_first=True)
    layer, x = make.module(layer).eval(), make.randn(1, length, 32)
    position = make.tensor(torch.arange(length))
    age = position[:, None] - position
    hidden, padding = (age < 0) | (age >= window), position[None] >= length - padded

    def step() -> dict[str, torch.Tensor]:
        with torch.no_grad():
            return {"y": layer(x, hidden, padding)}

    return step
