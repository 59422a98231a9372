from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/181832",
    family="distributed",
    symptom="grad_weight_rank0 off by",
    differs="One linear layer is sharded over two ranks.",
    workaround="Add out of place.",
    variants={"reported": {}, "out_of_place": {"in_place": False}},
    min_torch="2.9",
    ranks=2,
)
def fsdp_in_place_on_output_view(make: Make, *, in_place: bool = True) -> Step:
    """A residual is added in place to the view that a fully_shard module returns."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    start, batches = make.module(nn.Linear(6, 6)), make.randn(2, 4, 3, 6)
    mesh = None if make.is_reference else init_device_mesh(make.device.type, (2,))

    def step() -> dict[str, torch.Tensor]:
        layer: Any = copy.deepcopy(start)
        x = batches if make.is_reference else batches[make.rank]
        if mesh:
            fully_shard(layer, mesh=mesh, reshard_after_forward=False)
        y = layer(x).add_(x) if in_place else layer(x) + x
        y.square().mean().backward()
        grad = layer.weight.grad
        return {"grad_weight": grad.full_tensor() if hasattr(grad, "full_tensor") else grad}

    return step
