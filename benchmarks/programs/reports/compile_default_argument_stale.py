"""https://github.com/pytorch/pytorch/issues/178365

A mask function that differs only in a default argument reuses the first one's compiled graph. It
needs torch 2.9.1.
"""

import sys

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

torch.manual_seed(0)
q, k, v = torch.randn(3, 1, 1, 16, 8)
masks = []
for reach in (0, 4, 8):

    def visible(b, h, row, column, reach=reach):
        return column <= row + reach

    masks.append(create_block_mask(visible, None, None, 16, 16, device="cpu"))

attend = torch.compile(flex_attention, backend="aot_eager")
mixed = [attend(q, k, v, block_mask=mask) for mask in masks]

if "--truth" in sys.argv:
    allowed = torch.ones(16, 16).tril(8) > 0
    right = torch.nn.functional.scaled_dot_product_attention(q, k, v, allowed)
    print("SOUND" if torch.allclose(mixed[-1], right, atol=1e-4) else "FAULT")
else:
    print([out.mean().item() for out in mixed])
