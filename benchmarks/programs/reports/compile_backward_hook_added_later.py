"""https://github.com/pytorch/pytorch/issues/115750

A full backward hook registered on a module after the first compiled call never runs.
"""

import sys

import torch

torch.manual_seed(0)
layer, data = torch.nn.Linear(4, 4), torch.randn(8, 4)


def score(x):
    return layer(x).tanh().sum()


def saliency(score):
    x = data.clone().requires_grad_()
    score(x).backward()
    return x.grad


fast = torch.compile(score, backend="aot_eager")
plain_map = saliency(fast)
layer.register_full_backward_hook(lambda module, grad_in, grad_out: (grad_in[0].relu(),))
guided_map = saliency(fast)

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(guided_map, saliency(score), atol=1e-6) else "FAULT")
else:
    print(plain_map.norm().item(), guided_map.norm().item())
