from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/197896",
    family="compiler",
    symptom="logged differs",
    differs="The list holds the sizes that the helper saw.",
    workaround="Create the object outside the compiled function.",
    variants={"reported": {}, "made_outside": {"made_inside": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_method_closure_append(make: Make, *, made_inside: bool = True) -> Step:
    """An object made in a compiled function appends to a list that its method closes over."""
    x = make.randn(8)
    sizes: list[int] = []

    class Logger:
        def log(self, size: int) -> None:
            sizes.append(size)

    existing = Logger()

    def forward(x: torch.Tensor) -> torch.Tensor:
        logger = Logger() if made_inside else existing
        logger.log(x.numel())
        return x + 1

    run = make.compile(forward)

    def step() -> dict[str, torch.Tensor]:
        sizes.clear()
        y = run(x)
        return {"y": y, "logged": torch.tensor(len(sizes))}

    return step
