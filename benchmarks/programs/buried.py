"""A model of 50 layers, one of which runs a bundled case's step: buried.py FILE VARIANT MODE."""

import sys

import torch
from torch import nn

from torchrepro import Make
from torchrepro.model.cells.modes import MODES
from torchrepro.worker.backend import flags
from torchrepro.worker.cases import loading


class Buried(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x):
        self.step()
        return x


def main(path, variant, mode_name):
    mode = MODES[mode_name]
    (spec,) = loading.load(path).values()
    arguments, options = spec.variants[variant]
    flags.apply(mode, options.attention)
    make = Make(mode.name, mode.device)
    make.compiler = torch.compile if mode.compiled else None
    torch.manual_seed(0)
    kinds = (lambda: nn.Linear(32, 32), lambda: nn.LayerNorm(32), nn.GELU)
    layers = [kinds[depth % 3]() for depth in range(49)]
    layers.insert(30, Buried(spec.function(make, **arguments)))
    model = nn.Sequential(*layers).to(mode.device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(torch.randn(8, 32, device=mode.device)).square().mean().backward()
        optimizer.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
