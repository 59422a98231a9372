from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="reduction",
    symptom="total off by",
    workaround="Call contiguous() on the nested tensor first.",
    variants={"reported": {}, "contiguous": {"is_packed": True}},
    min_torch="2.6",
    devices="cpu",
)
def jagged_sum_holes(make: Make, *, is_packed: bool = False) -> Step:
    """The sum of a jagged tensor that narrow has cut out of a padded batch."""
    padded, lengths = make.rand(2, 4, 3), [2, 3]

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"total": torch.cat([row[:n] for row, n in zip(padded, lengths)]).sum()}
        kept = torch.tensor(lengths, device=padded.device)
        jagged = torch.nested.narrow(padded, 1, 0, kept, layout=torch.jagged)
        return {"total": (jagged.contiguous() if is_packed else jagged).sum()}

    return step
