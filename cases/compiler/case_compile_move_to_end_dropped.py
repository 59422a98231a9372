from __future__ import annotations

from collections import OrderedDict

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/198189",
    family="compiler",
    symptom="order differs",
    differs="The keys are numbers, and their order is an output.",
    workaround="Pop the key and insert it again.",
    variants={"reported": {}, "reinserted": {"reinsert": True}},
    min_torch="2.0",
    compiled=True,
)
def compile_move_to_end_dropped(make: Make, *, reinsert: bool = False) -> Step:
    """OrderedDict.move_to_end on a cache that is passed to a compiled function."""
    entries = list(make.randn(3, 8))

    def look_up(cache: OrderedDict[int, torch.Tensor]) -> torch.Tensor:
        if reinsert:
            cache[0] = cache.pop(0)
        else:
            cache.move_to_end(0)
        return cache[0] + 1

    run = make.compile(look_up)

    def step() -> dict[str, torch.Tensor]:
        cache = OrderedDict(enumerate(entries))
        y = run(cache)
        return {"y": y, "order": torch.tensor(list(cache))}

    return step
