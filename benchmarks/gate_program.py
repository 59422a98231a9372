"""The program that benchmarks/gate.py follows: the judge's healthy steps, one after another.

    python gate_program.py DEVICE DTYPE PATTERN

Nothing is seeded. If SPOIL is set to a number, each step's output is scaled by one plus that.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys

import judge_steps
import torch


class Make:
    """As much of `torchrepro.Make` as the steps use."""

    def __init__(self, device):
        self.device = device

    def module(self, module, dtype=None):
        return module.to(self.device, dtype)

    def randn(self, *shape, **options):
        return torch.randn(*shape, device=self.device, **options)

    def rand(self, *shape, **options):
        return torch.rand(*shape, device=self.device, **options)

    def randint(self, *arguments):
        return torch.randint(*arguments, device=self.device)

    def autocast(self, dtype):
        return torch.autocast(self.device, dtype) if dtype else contextlib.nullcontext()

    def grads(self, y, _):
        y = y * (1 + float(os.environ.get("SPOIL", 0)))
        (y * torch.randn_like(y)).sum().backward()
        return {}


def main(device, dtype, pattern):
    for name, build in judge_steps.steps().items():
        if re.search(pattern, name):
            os.environ["PYTEST_CURRENT_TEST"] = name  # One release may lack a step, as of a test.
            with contextlib.suppress(AttributeError, NotImplementedError, RuntimeError, TypeError):
                build(Make(device), getattr(torch, dtype))()


if __name__ == "__main__":
    main(*sys.argv[1:])
