from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="distributed",
    symptom="loss_rank0 off by",
    workaround="Take the mean of the squared difference yourself.",
    variants={"reported": {}, "even": {"rows": 4}},
    min_torch="2.11",
    ranks=2,
    devices="cpu",
)
def dtensor_mse_loss_uneven(make: Make, *, rows: int = 3) -> Step:
    """The mean mse_loss of DTensors whose rows do not divide evenly among the ranks."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    x, target = make.tensor(torch.arange(rows * 2.0).view(rows, 2)), make.randn(rows, 2)
    mesh = None if make.is_reference else init_device_mesh(make.device.type, (2,))

    def step() -> dict[str, torch.Tensor]:
        if mesh is None:
            return {"loss": F.mse_loss(x, target)}
        sharded = [distribute_tensor(each, mesh, [Shard(0)]) for each in (x, target)]
        loss: Any = F.mse_loss(sharded[0], sharded[1])
        return {"loss": loss.full_tensor()}

    return step
