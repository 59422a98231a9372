from __future__ import annotations

import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/193671",
    family="autograd",
    symptom="the checkpoint changed the gradient",
    differs="Both bounds of the slope are equal, so that the right gradient is known.",
    workaround=(
        "Pass use_reentrant=True, or run the checkpoint under set_checkpoint_early_stop(False)."
    ),
    variants={"reported": {}, "then_tanh": {"is_last": False}},
)
def checkpoint_rrelu(make: Make, *, is_last: bool = True) -> Step:
    """RReLU in training mode is the last operator of a checkpoint that is not reentrant."""
    x = make.randn(64, 64, requires_grad=True)

    def block(h: torch.Tensor) -> torch.Tensor:
        h = F.leaky_relu(h, 0.25) if make.is_reference else F.rrelu(h, 0.25, 0.25, training=True)
        return h if is_last else h.tanh()

    def step() -> dict[str, torch.Tensor]:
        y = checkpoint(block, x, use_reentrant=False)
        grad, plain = (make.grads(each, {"x": x})["grad_x"] for each in (y, block(x)))
        # The slopes are unwritten memory. An assertion fails in one way, whatever that holds.
        assert torch.allclose(grad, plain), "the checkpoint changed the gradient"
        return {"y": y, "grad_x": grad}

    return step
