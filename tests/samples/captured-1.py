"""Captured by torchrepro (format 1) from train.py, on torch 2.14.1+cu130.

Each case is one distinct call. Its arguments are the sizes that `shrink` reduces.
"""

import os

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


def saved(name, shape):
    """One of the failing call's own tensors, cut to `shape`. No pickled code is run."""
    path = os.path.join(os.path.dirname(os.path.abspath(__file__)), 'captured-1.tensors.pt')
    return torch.load(path, weights_only=True)[name][tuple(map(slice, shape))].contiguous()


@case(family="ctc", symptom='RuntimeError: Expected input_lengths to have value at most N, but got value N (while checking arguments for ctc_loss_allocate_outputs)')
def ctc_loss_1(make: Make, *, frames=6, batch=2, classes=4, labels=2) -> Step:
    """ctc_loss, forward, at train.py:4."""
    # failed  RuntimeError: Expected input_lengths to have value at most 6, but got value 8 (while checking arguments for ctc_loss_allocate_outputs)
    # at      train.py:4   F.ctc_loss(x.permute(2, 0, 1).log_softmax(2), torch.tensor([[1, 2], [3, 1]]), [6, 8], [2, 2])
    # mode    cpu-onednn
    log_probs = make.tensor(saved("log_probs", (frames, batch, classes)), requires_grad=True)
    targets = make.tensor(saved("targets", (batch, labels)))
    input_lengths = saved("input_lengths", (batch,)).tolist()
    target_lengths = saved("target_lengths", (batch,)).tolist()

    def step():
        y = F.ctc_loss(log_probs, targets, input_lengths, target_lengths, blank=0, reduction="mean")
        return {"y": y}

    return step


@case(family="conv")
def conv1d_1(make: Make, *, batch=2, channels=3, length=8, filters=4) -> Step:
    """conv1d, forward, at train.py:3."""
    # at    train.py:3   x = F.conv1d(torch.randn(2, 3, 8), torch.randn(4, 3, 3, requires_grad=True))
    # mode  cpu-onednn
    x = make.randn(batch, channels, length)
    weight = make.randn(filters, channels, 3, requires_grad=True)

    def step():
        y = F.conv1d(x, weight, None)
        return {"y": y}

    return step
