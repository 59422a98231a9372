"""https://github.com/pytorch/pytorch/issues/195527

The float64 derivative of sigmoid is zero in the positive tail, though it is representable and
right in the negative one.
"""

import sys

import torch

margins = torch.tensor(
    [-40.0, -3.0, 0.5, 12.0, 38.0, 40.0], dtype=torch.float64, requires_grad=True
)
probability = torch.sigmoid(margins)
(density,) = torch.autograd.grad(probability.sum(), margins)

if "--truth" in sys.argv:
    tail = (-margins.detach().abs()).exp()
    print(
        "SOUND" if torch.allclose(density, tail / (1 + tail) ** 2, rtol=1e-6, atol=0) else "FAULT"
    )
else:
    print(density.tolist())
