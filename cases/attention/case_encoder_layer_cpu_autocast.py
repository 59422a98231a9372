from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/132613",
    family="attention",
    symptom=("expected scalar type BFloat16 but found Float", "must have the same dtype"),
    differs="The model has one small encoder layer, not six large ones.",
    workaround="Leave the encoder in training mode, with no dropout.",
    min_torch="2.0",
    variants={"reported": {}, "training": {"training": True}},
)
def encoder_layer_cpu_autocast(make: Make, *, training: bool = False) -> Step:
    """A linear layer and then an encoder layer, in eval mode under no_grad and CPU autocast."""
    encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model = make.module(nn.Sequential(nn.Linear(6, 16, bias=False), encoder)).train(training)
    x = make.randn(2, 10, 6)

    def step() -> dict[str, torch.Tensor]:
        with torch.no_grad(), make.autocast():
            return {"y": model(x)}

    return step
