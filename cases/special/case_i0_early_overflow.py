from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/192293",
    family="special",
    symptom="log_i0 has the wrong Inf",
    differs="Four inputs are tried, and the logarithm of the result is compared.",
    workaround="Work with logarithms: x + torch.special.i0e(x).log().",
    variants={"reported": {}, "up_to_709": {"highest": 709}},
)
def i0_early_overflow(make: Make, *, highest: int = 713) -> Step:
    """The Bessel function i0 from 710 to 713 in float64, where exp overflows but i0 does not."""
    x = make.tensor([highest - below for below in range(4)], torch.float64)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"log_i0": x + torch.special.i0e(x).log()}
        return {"log_i0": torch.special.i0(x).log()}

    return step
