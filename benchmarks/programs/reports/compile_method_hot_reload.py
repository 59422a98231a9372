"""https://github.com/pytorch/pytorch/issues/197860

After a method's code is replaced in place, as a notebook's autoreload does, the compiled function
keeps the old body.
"""

import sys

import torch


class Scaler:
    def apply(self, h):
        return h * 2.0


def edited(self, h):
    return h.tanh() * 0.5


torch.manual_seed(0)
layer, scaler, x = torch.nn.Linear(5, 3), Scaler(), torch.randn(4, 5)


def predict(x):
    return scaler.apply(layer(x))


fast = torch.compile(predict)
with torch.no_grad():
    first = fast(x)
    Scaler.apply.__code__ = edited.__code__
    second = fast(x)

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(second, predict(x), atol=1e-5) else "FAULT")
else:
    print(first.sum().item(), second.sum().item())
