from __future__ import annotations

from typing import Any

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/145208",
    family="compiler",
    compiled=True,
    symptom=("LoweringException: AssertionError", "can not return a BatchedTensor"),
    differs="This is the report's first example, at 128 tokens in float32. Eager mode fails too.",
    workaround="Expand the scalar to one value for each head, and index it by the head.",
    devices="cuda",
    min_torch="2.6",
    variants={"reported": {}, "for_each_head": {"shape": (2,)}},
)
def flex_learned_scalar_grad(
    make: Make, *, shape: tuple[int, ...] = (), backward: bool = True
) -> Step:
    """Compiled backward of FlexAttention whose scores are multiplied by a learned 0-D tensor."""
    from torch.nn.attention.flex_attention import flex_attention

    q, k, v = (make.randn(1, 2, 128, 64, requires_grad=backward) for _ in range(3))
    gain = make.tensor(torch.full(shape, 0.75), requires_grad=backward)

    def scaled(
        score: torch.Tensor, _batch: object, head: torch.Tensor, _row: object, _key: object
    ) -> torch.Tensor:
        return score * (gain[head] if shape else gain)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
        return flex_attention(q, k, v, score_mod=scaled)

    def written_out(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return (q @ k.transpose(2, 3) / 8 * gain.view(-1, 1, 1)).softmax(-1) @ v

    run = written_out if make.is_reference else make.compile(attend)

    def step() -> dict[str, torch.Tensor]:
        y = run(q, k, v)
        return {"y": y, **(make.grads(y, {"q": q, "gain": gain}) if backward else {})}

    return step
