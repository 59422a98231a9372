from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/198101",
    family="compiler",
    compiled=True,
    symptom="packed differs",
    differs="The numbers and the overwritten columns are others.",
    workaround="Overwrite the input outside the compiled function.",
    min_torch="2.1",
    variants={"reported": {}, "input_kept": {"overwrites": False}},
)
def compile_dtype_view_then_mutation(make: Make, *, overwrites: bool = True) -> Step:
    """A compiled function reads an int32 view of an int64 input, then overwrites the input."""
    start = make.randint(1, 100, (4, 6))

    def repack(words: torch.Tensor) -> torch.Tensor:
        halves = 3 * words.view(torch.int32)
        halves.add_(1)
        if overwrites:
            words[:, 1:4] = 0
        return halves.view(torch.int64)

    def written_out(words: torch.Tensor) -> torch.Tensor:
        packed = 3 * words + 1 + 2**32  # Each upper half is 0, and becomes 1.
        if overwrites:
            words[:, 1:4] = 0
        return packed

    run = written_out if make.is_reference else make.compile(repack)

    def step() -> dict[str, torch.Tensor]:
        words = start.clone()
        return {"packed": run(words), "words": words}

    return step
