from __future__ import annotations

import copy

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/196083",
    family="optim",
    symptom="twin off by",
    differs="Each optimizer has one parameter, with a fixed gradient.",
    workaround="Load copy.deepcopy(optimizer.state_dict()).",
    variants={"reported": {}, "deep_copy": {"copies": True}},
)
def optimizer_state_shared(make: Make, *, copies: bool = False) -> Step:
    """One live optimizer loads the state_dict of another, and then each takes a step."""
    start, grad = make.randn(8), make.randn(8)

    def step() -> dict[str, torch.Tensor]:
        weight, twin = start.clone(), start.clone()
        weight.grad, twin.grad = grad.clone(), grad.clone()
        first, second = (torch.optim.SGD([each], lr=0.1, momentum=0.9) for each in (weight, twin))
        first.step()
        state = first.state_dict()
        second.load_state_dict(copy.deepcopy(state) if copies or make.is_reference else state)
        first.step()
        second.step()
        return {"weight": weight, "twin": twin}

    return step
