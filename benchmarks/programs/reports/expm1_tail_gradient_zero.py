"""https://github.com/pytorch/pytorch/issues/192406

The float64 derivative of expm1 is zero for large negative inputs, where exp is representable.
"""

import sys

import torch

rate = torch.tensor([0.1, 1.0, 4.0, 4.5], dtype=torch.float64, requires_grad=True)
failed_by_then = -torch.expm1(-10 * rate)
(sensitivity,) = torch.autograd.grad(failed_by_then.sum(), rate)

if "--truth" in sys.argv:
    print(
        "SOUND"
        if torch.allclose(sensitivity, 10 * (-10 * rate.detach()).exp(), rtol=1e-6, atol=0)
        else "FAULT"
    )
else:
    print(sensitivity.tolist())
