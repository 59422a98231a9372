from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/174984",
    family="fft",
    symptom="FFT error",
    differs="The report asks for a clear error. The case expects an empty result, as NumPy gives.",
    workaround="Skip the transform when the batch is empty.",
    variants={"reported": {}, "batch_1": {"empty": False}},
)
def rfft_empty_batch(make: Make, *, empty: bool = True) -> Step:
    """rfft of a batch of no signals."""
    x, rows = make.randn(1, 2, 16), 0 if empty else 1

    def step() -> dict[str, torch.Tensor]:
        y = torch.fft.rfft(x)[:rows] if make.is_reference else torch.fft.rfft(x[:rows])
        return {"y": torch.view_as_real(y)}

    return step
