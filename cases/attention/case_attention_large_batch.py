from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/181235",
    family="attention",
    symptom="mha_graph.execute",
    differs=(
        "The first key is never padding, so that no row is wholly masked. torch picks the backend."
    ),
    workaround="Split the batch, or call torch.backends.cuda.enable_cudnn_sdp(False).",
    devices="cuda",
    min_torch="2.0",
    variants={"reported": {}, "batch_65535": {"batch": 65_535}},
)
def attention_large_batch(make: Make, *, batch: int = 65_536, keys: int = 2) -> Step:
    """float16 MultiheadAttention with a padding mask on a batch of 65,536."""
    attention = make.module(nn.MultiheadAttention(8, 1, batch_first=True), torch.float16)
    query = make.rand(batch, 1, 8, dtype=torch.float16)
    memory = make.rand(batch, keys, 8, dtype=torch.float16)
    padding = make.randint(2, (batch, keys), dtype=torch.bool)
    padding[:, 0] = False

    def step() -> dict[str, torch.Tensor]:
        y, _ = attention(query, memory, memory, key_padding_mask=padding, need_weights=False)
        return {"y": y}

    return step
