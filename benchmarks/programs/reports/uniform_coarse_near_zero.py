"""https://github.com/pytorch/pytorch/issues/16706

Float32 uniforms lie on a grid of 2**-24, so exact zeros turn up and their logarithm is infinite.
"""

import math
import sys

import torch

torch.manual_seed(0)
longest = 0.0
for _ in range(16):
    u = torch.distributions.Uniform(0.0, 1.0).sample((4_000_000,))
    longest = max(longest, -u.log().min().item())

if "--truth" in sys.argv:
    print("SOUND" if math.isfinite(longest) else "FAULT")
else:
    print(longest)
