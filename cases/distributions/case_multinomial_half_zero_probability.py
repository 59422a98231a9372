from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/192812",
    family="distributions",
    symptom="a token of probability zero was drawn",
    differs="Sixteen tokens share all the probability. A step makes 3,200 draws.",
    workaround="Sample from float32 probabilities.",
    variants={"reported": {}, "float32": {"dtype": torch.float32}},
    min_torch="2.2",
    reference=None,
    heavy="cpu",
)
def multinomial_half_zero_probability(
    make: Make, *, dtype: torch.dtype = torch.float16, tokens: int = 2**17, batches: int = 200
) -> Step:
    """multinomial draws from float16 probabilities, nearly all zero, over a large vocabulary."""
    probabilities = make.tensor(F.pad(torch.full((16, 16), 1 / 16), (0, tokens - 16)), dtype)

    def step() -> dict[str, torch.Tensor]:
        for _ in range(batches):
            drawn = torch.multinomial(probabilities, 1)
            assert drawn.max() < 16, "a token of probability zero was drawn"
        return {}

    return step
