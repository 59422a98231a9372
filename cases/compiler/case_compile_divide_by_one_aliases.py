from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/197893",
    family="compiler",
    symptom="logits off by",
    differs=("The function also returns each row's largest logit, so that a kernel is generated."),
    workaround="Clone the result outside the compiled function before updating it in place.",
    variants={"reported": {}, "temperature_0_9": {"temperature": 0.9}},
    min_torch="2.0",
    compiled=True,
)
def compile_divide_by_one_aliases(make: Make, *, temperature: float = 1.0) -> Step:
    """Compiled division by 1.0 returns its input, which the caller then updates in place."""
    start = make.randn(4, 8)
    run = make.compile(lambda logits: (logits / temperature, logits.amax(1)))

    def step() -> dict[str, torch.Tensor]:
        logits = start.clone()
        scaled, largest = run(logits)
        scaled.clamp_(min=0)
        return {"logits": logits, "scaled": scaled, "largest": largest}

    return step
