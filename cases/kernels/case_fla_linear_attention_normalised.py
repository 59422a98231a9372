from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/fla-org/flash-linear-attention/pull/875",
    family="kernels",
    symptom="grad_k off by",
    differs="Queries and keys are positive, and only the keys' gradient is checked.",
    workaround="Pass normalize=False, and divide in plain torch.",
    variants={"reported": {}, "unnormalised": {"normalize": False}},
    devices="cuda",
    timeout=600,
    heavy=True,
    needs=("fla", "triton"),
)
def fla_linear_attention_normalised(make: Make, *, normalize: bool = True) -> Step:
    """The keys' gradient in fla's chunk_linear_attn with normalize=True."""
    from fla.ops.linear_attn import chunk_linear_attn

    # With twice the tokens the square of the sum overflows float16, which is another fault.
    q, k = (make.rand(1, 64, 2, 64, dtype=torch.float16, requires_grad=True) for _ in range(2))
    v = make.randn(1, 64, 2, 64, dtype=torch.float16)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            scores = torch.einsum("bthd,bshd->bhts", q, k).tril() / 8
            y = torch.einsum("bhts,bshd->bthd", scores, v)
            y = y / (q * k.cumsum(1) / 8).sum(-1, keepdim=True) if normalize else y
        else:
            y = chunk_linear_attn(q, k, v, normalize=normalize)[0]
        return {"y": y, **make.grads(y, {"k": k})}

    return step
