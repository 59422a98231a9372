from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/191433",
    family="compiler",
    symptom=("trained off by", "served off by", "trained has", "served has"),
    differs="The layers are written as functions.",
    workaround="Run the linear layer outside autocast.",
    variants={"reported": {}, "float32": {"dtype": None}},
    devices="cuda",
    min_torch="2.1",
    compiled=True,
)
def compile_embeddings_rms_autocast(
    make: Make, *, batch: int = 96, dtype: torch.dtype | None = torch.bfloat16
) -> Step:
    """Compiled under autocast: five embeddings and a linear layer are summed, then RMS-normed."""
    tables = [make.randn(4, 192, requires_grad=True) for _ in range(5)]
    weight, gain = make.randn(192, 2, requires_grad=True), make.randn(192, requires_grad=True)
    codes, amounts = make.randint(4, (batch, 8, 5)), make.randn(batch, 8, 2)

    @make.compile
    def features(codes: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
        first, *rest = (F.embedding(codes[..., n], each) for n, each in enumerate(tables))
        x = sum(rest, first) + F.linear(amounts, weight)
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gain

    def step() -> dict[str, torch.Tensor]:
        with make.autocast(dtype):
            trained = features(codes, amounts)
            with torch.no_grad():
                return {"trained": trained, "served": features(codes, amounts)}

    return step
