from __future__ import annotations

from typing import Any

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/172568",
    family="autograd",
    symptom=("grad_gate off by", "grad_drive off by"),
    differs="It follows a later comment of the thread, with a gated linear recurrence.",
    workaround='Pass combine_mode="generic".',
    variants={"reported": {}, "generic": {"combine_mode": "generic"}},
    min_torch="2.9",
    isolate=True,
)
def associative_scan_pair_gradient(make: Make, *, combine_mode: str = "pointwise") -> Step:
    """Backward of a pointwise associative_scan over two tensors, one of which scales the other."""
    from torch._higher_order_ops.associative_scan import associative_scan

    gate, drive = make.rand(6, 4, requires_grad=True), make.randn(6, 4, requires_grad=True)

    def follow(first: Any, second: Any) -> Any:
        return first[0] * second[0], first[1] * second[0] + second[1]

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            states = [drive[0]]
            for t in range(1, len(drive)):
                states.append(states[-1] * gate[t] + drive[t])
            y = torch.stack(states)
        else:
            try:
                y = associative_scan(follow, (gate, drive), 0, combine_mode=combine_mode)[1]
            except ValueError as refusal:
                if "need to be on CUDA" not in str(refusal):
                    raise
                make.skip("this torch has a pointwise scan only on CUDA")
        return {"y": y, **make.grads(y, {"gate": gate, "drive": drive})}

    return step
