"""https://github.com/pytorch/pytorch/issues/169253

A compiled forward's append to a class-level list is dropped. It needs torch 2.9.1.
"""

import sys

import torch


class Layer(torch.nn.Linear):
    penalties = []  # noqa: RUF012

    def forward(self, x):
        out = super().forward(x)
        Layer.penalties.append(out.abs().mean())
        return out


def loss_of(model, x):
    Layer.penalties.clear()
    return model(x).square().mean() + sum(Layer.penalties)


torch.manual_seed(0)
layer, x = Layer(4, 4), torch.randn(8, 4)
loss = loss_of(torch.compile(layer), x)

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(loss, loss_of(layer, x), atol=1e-5) else "FAULT")
else:
    print(loss.item())
