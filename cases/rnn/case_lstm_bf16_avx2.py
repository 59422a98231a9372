from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/88136",
    family="rnn",
    symptom="could not create a primitive",
    differs=(
        "The shapes are adapted. One variant holds oneDNN to AVX2, as on a processor without "
        "AVX-512."
    ),
    workaround="Run the LSTM in float32, or turn oneDNN off.",
    devices="cpu",
    min_torch="1.11",
    variants={
        "reported": {},
        "held_to_avx2": Variant(env={"ONEDNN_MAX_CPU_ISA": "AVX2"}, heavy=True),
    },
)
def lstm_bf16_avx2(make: Make, *, steps: int = 5) -> Step:
    """An LSTM converted to bfloat16, on a processor with no bfloat16 instructions."""
    lstm = make.module(nn.LSTM(8, 16), torch.bfloat16)
    x = make.randn(steps, 3, 8, dtype=torch.bfloat16)

    def step() -> dict[str, torch.Tensor]:
        return {"y": lstm(x)[0]}

    return step
