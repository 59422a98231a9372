from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/173531",
    family="elementwise",
    symptom=("second off by", "second has NaN"),
    differs="The narrower target comes first, so that the faulty kernel writes within bounds.",
    workaround="Make one call for each dtype of the targets.",
    min_torch="2.1",
    variants={"reported": {}, "one_dtype": {"second_type": torch.bfloat16}},
)
def foreach_copy_mixed_targets(
    make: Make, *, count: int = 256, second_type: torch.dtype = torch.float32
) -> Step:
    """_foreach_copy_ into targets of two dtypes, which are all written as the first one's."""
    sources = [make.randn(count) for _ in range(2)]
    types = [make.dtype(torch.bfloat16), make.dtype(second_type)]

    def step() -> dict[str, torch.Tensor]:
        first, second = (torch.zeros(count, dtype=each, device=make.device) for each in types)
        torch._foreach_copy_([first, second], sources)
        return {"first": first, "second": second}

    return step
