"""https://github.com/pytorch/pytorch/issues/195451

A scatter result that is copied back to the input and returned shares the input's memory, so a
later write to it changes the state.
"""

import sys

import torch


def write_row(state, row):
    updated = torch.slice_scatter(state, row, 0, 0, 1)
    state.copy_(updated)
    return updated


def run(step):
    torch.manual_seed(0)
    state = torch.randn(4, 6)
    for _ in range(3):
        snapshot = step(state, torch.randn(1, 6))
        snapshot.mul_(0.5)
    return state


state = run(torch.compile(write_row))

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(state, run(write_row)) else "FAULT")
else:
    print(state.norm().item())
