from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/184368",
    family="compiler",
    symptom="y off by",
    differs="The model is one layer. A refusal to read an overwritten output passes.",
    workaround="Clone each output before the next call.",
    variants={"reported": {}, "cloned": {"clones": True}},
    devices="cuda",
    min_torch="2.2",
    compiled=True,
)
def cudagraph_outputs_overwritten(make: Make, *, clones: bool = False) -> Step:
    """The outputs of a warmed-up model with mode="reduce-overhead" are kept across its replays."""
    batches = [make.randn(8, 16) for _ in range(4)]
    run = make.compile(
        make.module(nn.Sequential(nn.Linear(16, 16), nn.Tanh())), mode="reduce-overhead"
    )

    @torch.no_grad()
    def step() -> dict[str, torch.Tensor]:
        for each in batches:
            run(each)
        try:
            return {"y": torch.cat([run(x).clone() if clones else run(x) for x in batches])}
        except RuntimeError as refusal:
            if clones or "overwritten by a subsequent" not in str(refusal):
                raise
            make.note("torch refuses to read an overwritten output, so each was cloned")
            return {"y": torch.cat([run(x).clone() for x in batches])}

    return step
