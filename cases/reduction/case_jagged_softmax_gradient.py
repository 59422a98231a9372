from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="reduction",
    symptom="grad_values off by",
    workaround="Pad the samples with -inf, and take the softmax of that dense tensor.",
    variants={"reported": {}, "last_axis": {"axis": -1}},
    min_torch="2.5",
)
def jagged_softmax_gradient(make: Make, *, axis: int = 1) -> Step:
    """Backward of a jagged tensor's softmax along its ragged axis."""
    values, offsets = make.randn(5, 4, requires_grad=True), make.tensor([0, 2, 5])

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            y = torch.cat([each[None].softmax(axis)[0] for each in values.split([2, 3])])
        else:
            jagged = torch.nested.nested_tensor_from_jagged(values, offsets)
            y = jagged.softmax(axis).values()
        return {"y": y, **make.grads(y, {"values": values})}

    return step
