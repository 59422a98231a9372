from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/191499",
    family="compiler",
    symptom="least differs",
    differs=("The report is from Apple Silicon. The length of 18 is that of a comment about x86."),
    workaround="Convert to int32 before the reduction.",
    variants={"reported": {}, "widened": {"dtype": torch.int32}},
    min_torch="2.0",
    compiled=True,
)
def compile_uint8_min_vector(
    make: Make, *, length: int = 18, dtype: torch.dtype = torch.uint8
) -> Step:
    """The minimum of positive uint8 values, which fill only some lanes of a vector."""
    pixels = make.randint(10, 128, (length,), dtype=torch.uint8)
    run = make.compile(lambda pixels: pixels.to(dtype).amin())

    def step() -> dict[str, torch.Tensor]:
        return {"least": run(pixels)}

    return step
