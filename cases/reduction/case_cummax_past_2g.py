from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/pull/179160",
    family="reduction",
    symptom=("illegal memory access", "values differs", "indices differs"),
    differs=(
        "The scan is along the last axis, whose offsets are signed; the report's test scans an "
        "outer one, and needs 2**32 elements. The last eight rows are checked."
    ),
    workaround="Split the rows.",
    devices="cuda",
    memory=22,
    variants={"reported": Variant(faults_gpu=True), "exactly_2g": {"rows": 2**21}},
)
def cummax_past_2g(make: Make, *, rows: int = 2**21 + 8, width: int = 1024) -> Step:
    """cummax along the rows of an int8 matrix of more than 2**31 elements."""
    last = make.randint(-100, 100, (8, width), dtype=torch.int8)
    x = last if make.is_reference else F.pad(last, (0, 0, rows - 8, 0))

    def step() -> dict[str, torch.Tensor]:
        values, indices = x.cummax(1)
        return {"values": values[-8:], "indices": indices[-8:]}

    return step
