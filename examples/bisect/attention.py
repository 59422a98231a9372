"""A team's own module, which needs a package that no torch brings."""

import torch
from einops import rearrange
from torch.nn import functional as F


def attend(query: torch.Tensor, memory: torch.Tensor, heads: int = 2) -> torch.Tensor:
    q, kv = (rearrange(each, "b n (h d) -> b h n d", h=heads) for each in (query, memory))
    return rearrange(F.scaled_dot_product_attention(q, kv, kv), "b h n d -> b n (h d)")
