from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/NVIDIA/cudnn-frontend/pull/626",
    family="attention",
    symptom="CUDA_ERROR_INVALID_CONTEXT",
    differs="The report calls cuDNN's front end; here torch's attention launches the engine.",
    workaround="Make a CUDA call, such as torch.cuda.synchronize(), in the thread first.",
    devices="cuda",
    min_torch="2.5",
    attention="cudnn",
    reaches={"cuda-cudnn": "cudnn_attention"},
    variants={"reported": {}, "same_thread": {"new_thread": False}},
)
def sdpa_new_thread(make: Make, *, length: int = 128, new_thread: bool = True) -> Step:
    """A cuDNN engine compiled at run time, launched from a thread that has made no CUDA call."""
    q, k, v = (make.randn(2, 4, length, 64, dtype=torch.bfloat16) for _ in range(3))

    def step() -> dict[str, torch.Tensor]:
        here = F.scaled_dot_product_attention(q, k, v)
        if not new_thread:
            return {"here": here}
        with ThreadPoolExecutor(1) as thread:
            there = thread.submit(F.scaled_dot_product_attention, q, k, v).result()
        return {"here": here, "there": there}

    return step
