from __future__ import annotations

from functools import partial

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/158212",
    family="compiler",
    compiled=True,
    symptom=("grad_k off by", "grad_v off by", "grad_k has NaN", "grad_v has NaN", "y off by"),
    differs="The mask keeps the report's first three clauses, over two parts of 128 tokens.",
    workaround="Write the mask so that it divides no negative number.",
    devices="cuda",
    min_torch="2.6",
    variants={"reported": {}, "no_offset": {"offset": 0}},
)
def flex_floor_division_mask_grad(
    make: Make, *, part: int = 128, offset: int = 4, backward: bool = True
) -> Step:
    """Compiled FlexAttention whose mask floor-divides positions that an offset makes negative."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length = 2 * part
    q, k, v = (make.randn(1, 2, length, 64, requires_grad=backward) for _ in range(3))

    def sees(_batch: object, _head: object, row: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        row_group, key_group = (row - offset - part) // 4, (key - offset - part) // 4
        early = (row < part) & (key < part) & (row > key - 4)
        late = (row >= part) & ((row - part) % 4 != offset)
        behind = (key < part) & (key <= 4 * row_group + offset)
        beside = (key >= part) & ((key - part) % 4 != offset) & (row_group == key_group)
        return early | (late & (behind | beside))

    if make.is_reference:
        positions = make.tensor(torch.arange(length))
        dense = sees(0, 0, positions[:, None], positions)
        run = partial(F.scaled_dot_product_attention, attn_mask=dense)
    else:
        blocks = create_block_mask(sees, None, None, length, length, device=make.device)
        run = partial(make.compile(flex_attention), block_mask=blocks)

    def step() -> dict[str, torch.Tensor]:
        y = run(q, k, v)
        return {"y": y, **(make.grads(y, {"q": q, "k": k, "v": v}) if backward else {})}

    return step
