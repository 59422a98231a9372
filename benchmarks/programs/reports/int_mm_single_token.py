"""https://github.com/pytorch/pytorch/issues/195066

An int8 product whose one-row operand has stride 0 in that dimension writes nothing to its output.
"""

import sys

import torch

torch.manual_seed(0)
weight = torch.randint(-127, 127, (512, 512), dtype=torch.int8)
activation = torch.randn(512)
scale = activation.abs().max() / 127
token = (activation / scale).round().to(torch.int8).as_strided((1, 512), (0, 1))
accumulated = torch._int_mm(token, weight)
logits = accumulated * scale * 0.01

if "--truth" in sys.argv:
    print("SOUND" if torch.equal(accumulated.long(), token.long() @ weight.long()) else "FAULT")
else:
    print(logits.argmax().item())
