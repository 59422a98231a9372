from __future__ import annotations

import torch
from torch.distributions import ContinuousBernoulli, kl_divergence

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/72525",
    family="distributions",
    symptom="kl off by",
    differs="The divergence is held against its closed form, and not only against zero.",
    workaround="Clamp the logits to about -15 to 15.",
    variants={"reported": {}, "moderate": {"logit": -3.0}},
)
def kl_continuous_bernoulli_negative(make: Make, *, logit: float = -80.0) -> Step:
    """kl_divergence of two ContinuousBernoulli distributions, one with a saturated logit."""
    p, q = make.tensor([logit]), make.tensor([2.0])

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            mean = -1 / (-p).expm1() - 1 / p
            return {"kl": (p - q) * mean - (p.expm1() / p).log() + (q.expm1() / q).log()}
        return {"kl": kl_divergence(ContinuousBernoulli(logits=p), ContinuousBernoulli(logits=q))}

    return step
