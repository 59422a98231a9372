from __future__ import annotations

import torch
import torch.distributed as dist

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/192920",
    family="distributed",
    symptom="table_rank1 off by",
    differs="The table is square, so that a row serves as the contiguous twin.",
    workaround="Broadcast a contiguous copy, and copy it back.",
    variants={"reported": {}, "row": {"axis": 0}},
    devices="cpu",
    ranks=2,
)
def gloo_broadcast_column(make: Make, *, axis: int = 1) -> Step:
    """gloo broadcasts one column of a matrix."""
    tables = make.randn(2, 5, 5)

    def step() -> dict[str, torch.Tensor]:
        table = tables[make.rank].clone()
        if make.is_reference:
            table.select(axis, 0).copy_(tables[0].select(axis, 0))
        else:
            dist.broadcast(table.select(axis, 0), src=0)
        return {"table": table}

    return step
