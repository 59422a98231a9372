from __future__ import annotations

import itertools

import torch
from torch.nn import functional as F

from torchrepro import Control, Make, Step, Variant, case


@case(
    source="https://github.com/modelscope/FunASR/issues/3704",
    family="attention",
    symptom="step time far above",
    differs="One attention call stands for the report's model, and the batch stays fixed.",
    workaround="Pad to a few lengths, or call torch.backends.cuda.enable_cudnn_sdp(False).",
    devices="cuda",
    min_torch="2.5",
    attention="cudnn",
    reaches={"cuda-cudnn": "cudnn_attention"},
    variants={"reported": Variant(control=Control("one_length", 10)), "one_length": {"lengths": 1}},
)
def sdpa_changing_length(make: Make, *, longest: int = 320, lengths: int = 200) -> Step:
    """Training bfloat16 attention with a padding mask, at a new length in every step."""
    drawn = make.randn(3, 4, 4, longest, 64, dtype=torch.bfloat16)
    upstream = make.randn(4, 4, longest, 64, dtype=torch.bfloat16)
    position = make.tensor(torch.arange(longest)).expand(4, 1, 1, -1)
    coming = itertools.cycle(range(longest, max(longest - lengths, 8), -1))

    def step() -> dict[str, torch.Tensor]:
        length = next(coming)
        q, k, v = (each[:, :, :length].clone().requires_grad_() for each in drawn)
        y = F.scaled_dot_product_attention(q, k, v, position[..., :length] < length - 4)
        grads = make.grads(y, {"q": q, "k": k, "v": v}, upstream[:, :, :length].contiguous())
        return {"y": y, **grads}

    return step
