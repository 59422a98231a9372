from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/198131",
    family="compiler",
    symptom="saved off by",
    differs="The values are random.",
    workaround="Copy with saved.copy_(state), without slices.",
    variants={"reported": {}, "plain_copy": {"sliced": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_copy_then_update_source(make: Make, *, sliced: bool = True) -> Step:
    """One input is copied into another through whole slices, and is then updated in place."""
    start = make.randn(3, 4)

    def save_and_advance(saved: torch.Tensor, state: torch.Tensor) -> None:
        if sliced:
            saved[0:, :] = state[0:, :]
        else:
            saved.copy_(state)
        state.add_(1)

    run = make.compile(save_and_advance)

    def step() -> dict[str, torch.Tensor]:
        saved, state = torch.zeros_like(start), start.clone()
        run(saved, state)
        return {"saved": saved, "state": state}

    return step
