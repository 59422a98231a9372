from __future__ import annotations

import torch

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/196468",
    family="compiler",
    compiled=True,
    symptom="y off by",
    differs="The dropout layer, idle in eval mode, is left out, and the scores are divided by 4.",
    workaround='Compile with options={"pattern_matcher": False}.',
    min_torch="2.0",
    variants={
        "reported": {},
        "last_axis": {"axis": -1},
        # On CUDA, float32 attention is fused only where TF32 is allowed.
        "half": Variant({"dtype": torch.float16}, devices="cuda"),
    },
)
def compile_attention_softmax_dim(
    make: Make, *, axis: int = 0, dtype: torch.dtype = torch.float32
) -> Step:
    """Compiled hand-written attention whose softmax runs over the batch axis, not the last one."""
    q, k, v = (make.randn(4, 4, length, 8, dtype=dtype) for length in (2, 3, 3))

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        scores = (q @ k.transpose(-2, -1)) / 4.0
        return scores.softmax(axis) @ v

    run = make.compile(attend)

    def step() -> dict[str, torch.Tensor]:
        return {"y": run(q, k, v)}

    return step
