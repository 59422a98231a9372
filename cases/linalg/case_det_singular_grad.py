from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/104675",
    family="linalg",
    symptom="grad_matrix off by",
    differs="The second column is (2, 3), not (1, 1).",
    workaround="Write a small determinant out, or add a tiny multiple of the identity.",
    variants={"reported": {}, "invertible": {"corner": 0.5}},
)
def det_singular_grad(make: Make, *, corner: float = 0.0) -> Step:
    """The gradient of the determinant of a 2x2 matrix whose first column is zero."""
    matrix = make.tensor([[corner, 2.0], [0.0, 3.0]], requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        (a, b), (c, d) = matrix
        det = a * d - b * c if make.is_reference else torch.linalg.det(matrix)
        return {"det": det, **make.grads(det, {"matrix": matrix})}

    return step
