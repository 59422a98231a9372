from __future__ import annotations

from typing import Any

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="distributed",
    symptom="gradient_rank0 off by",
    workaround="Redistribute such gradients to Replicate before you clip them.",
    variants={"reported": {}, "sharded": {"axis": 1}},
    min_torch="2.9",
    ranks=2,
    devices="cpu",
)
def dtensor_clip_partial_gradient(make: Make, *, axis: int = 0) -> Step:
    """The product by which clip_grad_norm_ scales a gradient that is still a sum over ranks."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    terms, factor = make.randn(4, 4), make.tensor(0.125)
    mesh = None if make.is_reference else init_device_mesh(make.device.type, (2,))

    def step() -> dict[str, torch.Tensor]:
        if mesh is None:
            return {"gradient": terms.sum(axis) * factor}
        gradient: Any = distribute_tensor(terms, mesh, [Shard(0)]).sum(axis)
        torch._foreach_mul_([gradient], distribute_tensor(factor, mesh, [Replicate()]))
        return {"gradient": gradient.full_tensor()}

    return step
