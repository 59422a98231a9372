from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/57534",
    family="fft",
    symptom="storage_offset divisible by",
    differs=(
        "The report calls view_as_complex itself. Here autograd does, in the backward of an stft "
        "whose real and imaginary parts follow other features in a cat."
    ),
    workaround="Put the spectrum first in the cat.",
    variants={"reported": {}, "even_offset": {"before": 2}},
)
def stft_gradient_odd_offset(make: Make, *, before: int = 1) -> Step:
    """Backward of an stft seen as real numbers, whose upstream gradient starts at an odd offset."""
    x, other = make.randn(64, requires_grad=True), make.randn(before)
    window = make.tensor(torch.hann_window(16))

    def step() -> dict[str, torch.Tensor]:
        spectrum = torch.view_as_real(torch.stft(x, 16, window=window, return_complex=True))
        y = torch.cat([other, (spectrum * 1 if make.is_reference else spectrum).flatten()])
        return {"y": y, **make.grads(y, {"x": x})}

    return step
