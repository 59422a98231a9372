"""https://github.com/pytorch/pytorch/issues/195075

The gradient of hardtanh at NaN is 0 in the vectorized part of a tensor and 1 in its remainder.
"""

import sys

import torch

readings = torch.linspace(-2, 2, 19, dtype=torch.float64)
readings[[1, 18]] = torch.nan
readings.requires_grad_()
clipped = torch.nn.functional.hardtanh(readings)
clipped.sum().backward()

if "--truth" in sys.argv:
    sound = torch.allclose(readings.grad[1], readings.grad[18], equal_nan=True)
    print("SOUND" if sound else "FAULT")
else:
    print(readings.grad.tolist())
