from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/196570",
    family="compiler",
    symptom="compiling failed: KeyError",
    differs="The mask is opened by one index tensor, used on both axes.",
    workaround="Build the mask outside the compiled function.",
    variants={"reported": {}, "mask_outside": {"inside": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_softmax_indexed_mask(make: Make, *, size: int = 8, inside: bool = True) -> Step:
    """Softmax of scores plus a mask that the same graph fills by indexed assignment."""
    scores = make.randn(size, size)

    def new_mask() -> torch.Tensor:
        mask = scores.new_full((size, size), -1e4)
        index = torch.arange(size, device=scores.device)
        mask[index[None], index[:, None]] = 0
        return mask

    ready = new_mask()
    run = make.compile(lambda scores: (scores + (new_mask() if inside else ready)).softmax(-1))

    def step() -> dict[str, torch.Tensor]:
        return {"weights": run(scores)}

    return step
