from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/192483",
    family="linalg",
    symptom=("restored off by", "restored has NaN"),
    differs="The vectors are checked by taking a random vector into their basis and back.",
    workaround="Decompose in complex128.",
    devices="cuda",
    variants={"reported": {}, "complex128": {"dtype": torch.complex128}},
)
def eigh_complex_batch_repeated(
    make: Make, *, batch: int = 512, size: int = 40, dtype: torch.dtype = torch.complex64
) -> Step:
    """Four calls of eigh on one complex64 batch, whose vectors must be orthonormal each time."""
    half = make.randn(batch, size, size, dtype=dtype)
    matrices, probe = half + half.mH, make.randn(batch, size, 1, dtype=dtype)

    def there_and_back() -> torch.Tensor:
        basis = torch.linalg.eigh(matrices).eigenvectors
        return basis @ (basis.mH @ probe)

    def step() -> dict[str, torch.Tensor]:
        calls = [probe if make.is_reference else there_and_back() for _ in range(4)]
        return {"restored": torch.stack(calls)}

    return step
