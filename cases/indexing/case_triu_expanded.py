from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/165987",
    family="indexing",
    symptom="upper off by",
    differs="A clear refusal passes, as it is no longer silent.",
    workaround="Use triu, which makes a new tensor.",
    variants={"reported": {}, "contiguous": {"stored": 3}},
)
def triu_expanded(make: Make, *, stored: int = 1) -> Step:
    """In-place triu_ on one number expanded to a matrix: it must refuse, or give the triangle."""
    values = make.rand(stored, stored) + 1

    def step() -> dict[str, torch.Tensor]:
        square = values.clone().expand(3, 3)
        if not make.is_reference:
            try:
                return {"upper": square.triu_()}
            except RuntimeError as refusal:
                if "single memory location" not in str(refusal):
                    raise
                make.note("torch refuses to write to overlapping memory")
        return {"upper": square.contiguous().triu()}

    return step
