from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/154477",
    family="fft",
    symptom="Inconsistent configuration parameters",
    differs="The gradient's values are checked too.",
    workaround="Multiply the transform by a tensor of ones before the sum.",
    variants={"reported": {}, "dense_gradient": {"is_weighted": True}},
)
def ifft2_sum_backward(make: Make, *, is_weighted: bool = False) -> Step:
    """Backward through the sum of an inverse 2-D FFT, which gives MKL strides of zero."""
    x = make.randn(6, 7, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            total = x[0, 0]  # Every wave but the constant one sums to zero over the image.
        else:
            image = torch.fft.ifft2(x)
            total = (image * torch.ones_like(x) if is_weighted else image).sum()
        return make.grads(total.abs(), {"x": x})

    return step
