"""https://github.com/pytorch/pytorch/issues/175855

A compiled loop over a list does not visit the items appended while it runs. It needs torch 2.9.1.
"""

import sys

import torch


def pyramid(signal):
    levels = [signal]

    def walk():
        for level in levels:
            if len(levels) < 3:
                levels.append(level.view(-1, 2).mean(1))
            yield level.square().mean()

    return torch.stack(list(walk())).sum()


torch.manual_seed(0)
signal = torch.randn(16)
energy = torch.compile(pyramid)(signal)

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(energy, pyramid(signal)) else "FAULT")
else:
    print(energy.item())
