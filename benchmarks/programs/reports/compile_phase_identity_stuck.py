"""https://github.com/pytorch/pytorch/issues/196173

A compiled branch on the identity of an object's attributes stops alternating after a few calls.
"""

import sys

import torch


class Splitting:
    def __init__(self):
        self.drift, self.damp = object(), object()
        self.phase = self.drift


def advance(x, scheme):
    drifting = scheme.phase is scheme.drift
    scheme.phase = scheme.damp if drifting else scheme.drift
    if drifting:
        return x + x.sin()
    return 0.5 * x


def simulate(step):
    x, scheme = torch.linspace(0.5, 2, 4), Splitting()
    for _ in range(6):
        x = step(x, scheme)
    return x


final = simulate(torch.compile(advance))

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(final, simulate(advance), atol=1e-4) else "FAULT")
else:
    print(final.tolist())
