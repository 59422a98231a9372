"""https://github.com/pytorch/pytorch/issues/133557

Quantizing positive infinity gives the lowest level instead of the highest.
"""

import sys

import torch

depth = 1 / torch.tensor([0.5, 0.1, 0.02, 0.0])
stored = torch.quantize_per_tensor(depth, 1.0, 133, torch.quint8)

if "--truth" in sys.argv:
    print("SOUND" if stored.int_repr()[-1] == 255 else "FAULT")
else:
    print(stored.dequantize().tolist())
