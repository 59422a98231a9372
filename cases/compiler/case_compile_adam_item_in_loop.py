from __future__ import annotations

import torch

from torchrepro import Make, Step, Variant, case

# The fault needs these caches, which torch has on and a compile cell has off.
CACHES_ON = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "1", "TORCHINDUCTOR_AUTOGRAD_CACHE": "1"}


@case(
    source="https://github.com/pytorch/pytorch/issues/185382",
    family="compiler",
    symptom="weight off by",
    differs="There are four updates, and the learning rate is 0.1.",
    workaround="Count steps in a tensor, without item(), or set TORCHINDUCTOR_AUTOGRAD_CACHE=0.",
    variants={"reported": Variant({}, env=CACHES_ON), "tensor_count": {"item": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_adam_item_in_loop(make: Make, *, item: bool = True) -> Step:
    """A hand-written Adam in a compiled loop, whose step size comes from item()."""
    start, grad = make.randn(8), make.randn(8)

    def adam(
        weight: torch.Tensor, mean: torch.Tensor, square: torch.Tensor, count: torch.Tensor
    ) -> None:
        count.add_(1)
        mean.mul_(0.9).add_(grad, alpha=0.1)
        square.mul_(0.999).addcmul_(grad, grad, value=0.001)
        steps = count.item() if item else count
        rate = 0.1 / (1 - 0.9**steps)
        spread = square.sqrt() / (1 - 0.999**steps) ** 0.5 + 1e-8
        if isinstance(rate, float):
            weight.addcdiv_(mean, spread, value=-rate)
        else:
            weight.sub_(rate * mean / spread)

    def train(weight: torch.Tensor) -> torch.Tensor:
        mean, square = torch.zeros_like(weight), torch.zeros_like(weight)
        count = weight.new_zeros((), dtype=torch.float64)
        for _ in range(4):
            adam(weight, mean, square, count)
        return weight

    run = make.compile(train)

    def step() -> dict[str, torch.Tensor]:
        return {"weight": run(start.clone())}

    return step
