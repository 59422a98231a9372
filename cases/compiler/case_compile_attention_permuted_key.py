from __future__ import annotations

import torch

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/195320",
    family="compiler",
    compiled=True,
    symptom="y off by",
    differs="The sizes and the permutation were chosen to fit the thread's account of the cause.",
    workaround='Compile with options={"pattern_matcher": False}.',
    min_torch="2.0",
    variants={
        "reported": {},
        "transposed": {"order": (0, 1, 3, 2)},
        # On CUDA, float32 attention is fused only where TF32 is allowed.
        "half": Variant({"dtype": torch.float16}, devices="cuda"),
    },
)
def compile_attention_permuted_key(
    make: Make, *, order: tuple[int, ...] = (0, 2, 3, 1), dtype: torch.dtype = torch.float32
) -> Step:
    """Compiled hand-written attention whose key is permuted, and not merely transposed."""
    q, k, v = (make.randn(1, 8, 8, 16, dtype=dtype) for _ in range(3))

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        scores = (q @ k.permute(order)) * 0.25
        return scores.softmax(-1) @ v

    run = make.compile(attend)

    def step() -> dict[str, torch.Tensor]:
        return {"y": run(q, k, v)}

    return step
