"""Max and average pooling, plain and adaptive."""

from __future__ import annotations

import math

from torchrepro.shared.calls.description import Call
from torchrepro.worker.fuzz.sampler import CallSampler, F, generates, rank_of

_NAMES = [f"{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)]


@generates(*_NAMES, weight=3)
def pool(name: str, draw: CallSampler) -> Call:
    rank = rank_of(name)
    leading, space = _leading(draw), draw.sizes(rank, 1)
    kernel = draw.each(rank, 1, 2, 2, 3, 3, 4, 5)
    padding = [draw.rng.randint(0, each // 2) for each in kernel]
    options: dict[str, object] = {"ceil_mode": draw.chance(0.4)}
    dilation = [1] * rank
    if name.startswith("max"):
        if not any(padding):  # With both, a window can miss the input, and then has no maximum.
            options["dilation"] = dilation = draw.each(rank, 1, 1, 2, 3)
        options["return_indices"] = draw.chance(0.3)
    else:
        options["count_include_pad"] = draw.chance()
        if rank > 1 and draw.chance(0.15):
            options["divisor_override"] = 3
    draw.require(
        all(n + 2 * p > d * (k - 1) for n, p, d, k in zip(space, padding, dilation, kernel))
    )
    return draw.call(
        F + name,
        input=draw.tensor(*leading, *space),
        kernel_size=kernel,
        stride=draw.each(rank, 1, 1, 2, 2, 3),
        padding=padding,
        **options,
    )


@generates(*(f"adaptive_{name}" for name in _NAMES), weight=3)
def adaptive_pool(name: str, draw: CallSampler) -> Call:
    rank = rank_of(name)
    leading, space = _leading(draw), draw.sizes(rank, 1)
    size = [1] * rank if draw.chance(0.15) else draw.sizes(rank, 1)
    draw.fits(math.prod([*leading, *size]))
    options = {"return_indices": True} if "max" in name and draw.chance(0.3) else {}
    return draw.call(F + name, input=draw.tensor(*leading, *space), output_size=size, **options)


def _leading(draw: CallSampler) -> list[int]:
    return [draw.size(), draw.size(1)] if draw.chance(0.9) else [draw.size(1)]
