from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="rnn",
    symptom="view size is not compatible",
    workaround="Make the weights contiguous.",
    variants={"reported": {}, "contiguous": {"transposed": False}},
)
def lstm_transposed_weight(make: Make, *, transposed: bool = True) -> Step:
    """An LSTM is given an input weight that is the transpose of another tensor."""
    x, state = make.randn(3, 1, 2), make.randn(1, 1, 4)
    of_input, of_state = make.randn(2, 16).t(), make.randn(16, 4)

    def step() -> dict[str, torch.Tensor]:
        weights = [of_input if transposed else of_input.contiguous(), of_state]
        return {"y": torch.lstm(x, (state, state), weights, False, 1, 0.0, False, False, False)[0]}

    return step
