"""https://github.com/pytorch/pytorch/issues/197846

native_dropout with train=None drops and rescales in the forward pass, but its backward leaves out
the rescaling.
"""

import sys

import torch

torch.manual_seed(0)
layer, x = torch.nn.Linear(6, 16), torch.randn(8, 6)
hidden = layer(x)
dropped, mask = torch.native_dropout(hidden, 0.5, None)
dropped.square().mean().backward()
got = layer.weight.grad

if "--truth" in sys.argv:
    again = layer(x) * mask * 2
    assert torch.allclose(again, dropped)
    print(
        "SOUND"
        if torch.allclose(
            got, torch.autograd.grad(again.square().mean(), layer.weight)[0], atol=1e-6
        )
        else "FAULT"
    )
else:
    print(got.norm().item())
