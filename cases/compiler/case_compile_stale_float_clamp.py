from __future__ import annotations

import uuid

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case

# The stale value comes from these caches. torch has them on, and compile cells have them off.
GRAPH_CACHES = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "1", "TORCHINDUCTOR_AUTOGRAD_CACHE": "1"}


@case(
    source="https://github.com/pytorch/pytorch/issues/194976",
    family="compiler",
    compiled=True,
    symptom=("y off by", "grad_x off by"),
    differs="The inputs have four rows. The three calls are those of Megatron-LM's issue 6918.",
    workaround="Set torch._dynamo.config.specialize_float = True.",
    min_torch="2.7",
    variants={"reported": Variant({}, env=GRAPH_CACHES), "one_limit": {"between": 1.0}},
)
def compile_stale_float_clamp(make: Make, *, between: float = 0.5) -> Step:
    """A compiled function clamps to a Python float that is 1.0, then 0.5, then 1.0 again."""
    from torch.compiler import config

    config.cache_key_tag = uuid.uuid4().hex  # No graph that an earlier run stored may be used.
    first = make.randn(4, 2)
    x = (2 * make.randn(4, 4)).requires_grad_()

    def gated(x: torch.Tensor, limit: float) -> torch.Tensor:
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate).clamp(max=limit) * value.clamp(-limit, limit)

    run = make.compile(gated)

    def step() -> dict[str, torch.Tensor]:
        run(first, 1.0)
        make.grads(run(x, between), {"x": x})
        y = run(x, 1.0)
        return {"y": y, **make.grads(y, {"x": x})}

    return step
