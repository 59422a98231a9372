from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/AOSSIE-Org/OpenVerifiableLLM/issues/100",
    family="rnn",
    symptom="could not create a primitive",
    differs="One small LSTM stands for the report's model. It fails only without AVX-512.",
    workaround="Leave the LSTM outside autocast, or turn oneDNN off.",
    devices="cpu",
    variants={
        "reported": {},
        "held_to_avx2": Variant(env={"ONEDNN_MAX_CPU_ISA": "AVX2"}, heavy=True),
    },
)
def lstm_autocast_avx2(make: Make, *, steps: int = 5) -> Step:
    """A float32 LSTM under bfloat16 autocast, on a processor with no bfloat16 instructions."""
    lstm, x = make.module(nn.LSTM(8, 16)), make.randn(steps, 3, 8)

    def step() -> dict[str, torch.Tensor]:
        with make.autocast():
            return {"y": lstm(x)[0]}

    return step
