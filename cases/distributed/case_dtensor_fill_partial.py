from __future__ import annotations

from typing import Any

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="distributed",
    symptom="y_rank0 off by",
    workaround="Redistribute to Replicate first, or use torch.full_like.",
    variants={"reported": {}, "sharded": {"axis": 1}},
    min_torch="2.9",
    ranks=2,
    devices="cpu",
)
def dtensor_fill_partial(make: Make, *, axis: int = 0) -> Step:
    """fill_ on a DTensor that is still a sum of each rank's terms."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    x = make.randn(4, 4)
    mesh = None if make.is_reference else init_device_mesh(make.device.type, (2,))

    def step() -> dict[str, torch.Tensor]:
        if mesh is None:
            return {"y": x.sum(axis).fill_(2)}
        sums: Any = distribute_tensor(x, mesh, [Shard(0)]).sum(axis)
        return {"y": sums.fill_(2).full_tensor()}

    return step
