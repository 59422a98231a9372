from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/118628",
    family="attention",
    symptom=("y has NaN", "y off by"),
    differs="The layer is torch's own, not a subclass that records weights.",
    workaround="Call torch.backends.mha.set_fastpath_enabled(False).",
    variants={"reported": {}, "training": {"training": True}},
)
def encoder_layer_float_bias(
    make: Make, *, batch: int = 3, length: int = 5, training: bool = False
) -> Step:
    """TransformerEncoderLayer in eval under no_grad, given a finite float attention bias."""
    layer = make.module(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True))
    # With no dropout, training differs only in its path.
    layer.train(training or make.is_reference)
    x, bias = make.randn(batch, length, 8), make.randn(2 * batch, length, length)

    def step() -> dict[str, torch.Tensor]:
        with torch.no_grad():
            return {"y": layer(x, src_mask=bias)}

    return step
