"""https://github.com/pytorch/pytorch/issues/51718

Quantized leaky ReLU gives other values for the same inputs once the tensor has 64 elements.
"""

import sys

import torch
import torch.nn.functional as F

scale = 0.061773329973220825
levels = torch.quantize_per_tensor(torch.arange(-64, 0) * scale, scale, 126, torch.quint8)
out = F.leaky_relu(levels, 0.1)

if "--truth" in sys.argv:
    print(
        "SOUND"
        if torch.equal(out.int_repr()[:63], F.leaky_relu(levels[:63].clone(), 0.1).int_repr())
        else "FAULT"
    )
else:
    print(out.dequantize().mean().item())
