from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/torchtitan/issues/1237",
    family="linear",
    kind="limit",
    symptom="the padding changed a token's gradient",
    differs="There are two experts, and the padding repeats the first token.",
    workaround="Cut the buffer at offs[-1], or fill its padding from a row that is no real token.",
    variants={"reported": {}, "no_padding": {"padding": 0}},
    min_torch="2.9",
)
def grouped_mm_padding_rows(make: Make, *, padding: int = 32) -> Step:
    """Backward of _grouped_mm leaves the rows past its last group unwritten, and a gather sums them
    into a real token's gradient."""
    if make.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        make.skip("grouped products need compute capability 8.0")
    tokens = make.randn(64, 32, dtype=torch.bfloat16, requires_grad=True)
    weights = make.randn(2, 32, 32, dtype=torch.bfloat16)
    slots = make.tensor(F.pad(torch.arange(64), (0, padding)))
    ends = make.tensor([32, 64], torch.int32)

    def gradient(rows: torch.Tensor) -> torch.Tensor:
        if make.is_reference:
            y = (rows[:64].view(2, 32, 32) @ weights.mT).flatten(0, 1)
        else:
            y = torch._grouped_mm(rows, weights.mT, offs=ends)[:64]
        return make.grads(y, {"tokens": tokens})["grad_tokens"]

    def step() -> dict[str, torch.Tensor]:
        padded, plain = gradient(tokens[slots]), gradient(tokens)
        # The rows are unwritten memory. An assertion fails in one way, whatever that holds.
        assert torch.allclose(padded, plain, 0.1, 0.1), "the padding changed a token's gradient"
        return {"grad_tokens": padded}

    return step
