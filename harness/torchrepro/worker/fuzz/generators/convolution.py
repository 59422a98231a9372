"""Convolutions, their transposes, and the patches that they are made of."""

from __future__ import annotations

import math

from torchrepro.shared.calls.description import Call
from torchrepro.worker.fuzz.sampler import CallSampler, F, generates, rank_of


@generates("conv1d", "conv2d", "conv3d", weight=10)
@generates("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", weight=6)
def convolution(name: str, draw: CallSampler) -> Call:
    rank, is_transposed = rank_of(name), "transpose" in name
    batch, space = draw.size(), draw.sizes(rank, 1)
    groups, inputs, outputs = 1, draw.size(1), draw.size(1)
    if draw.chance(0.2):
        groups, inputs, outputs = inputs, 1, draw.one(1, 1, 2)
    elif draw.chance(0.25):
        groups = draw.one(2, 3, 4)
    kernel, stride = draw.each(rank, 1, 1, 2, 3, 3, 4, 5, 7), draw.each(rank, 1, 1, 1, 2, 3)
    padding, dilation = draw.each(rank, 0, 0, 1, 2, 3), draw.each(rank, 1, 1, 1, 2, 3)
    reach = [d * (k - 1) + 1 for k, d in zip(kernel, dilation)]
    options: dict[str, object] = {"stride": stride, "padding": padding}
    if is_transposed:
        extra = [draw.rng.randrange(each) for each in stride]
        options["output_padding"] = extra
        result = [
            (n - 1) * s - 2 * p + r + e
            for n, s, p, r, e in zip(space, stride, padding, reach, extra)
        ]
        weight = draw.tensor(groups * inputs, outputs, *kernel)
    else:
        result = [(n + 2 * p - r) // s + 1 for n, s, p, r in zip(space, stride, padding, reach)]
        weight = draw.tensor(groups * outputs, inputs, *kernel)
        if max(stride) == 1 and draw.chance(0.15):
            options["padding"], result = "same", space
    draw.require(min(result) > 0)
    draw.fits(batch * groups * outputs * math.prod(result))
    draw.work(batch * weight.count * math.prod(space if is_transposed else result))
    return draw.call(
        F + name,
        input=draw.tensor(*([batch] if draw.chance(0.95) else []), groups * inputs, *space),
        weight=weight,
        bias=draw.maybe(draw.tensor(groups * outputs)),
        **options,
        dilation=dilation,
        groups=groups,
    )


@generates("fold", "unfold", weight=1)
def patches(name: str, draw: CallSampler) -> Call:
    batch, channels, space = draw.size(), draw.size(1), draw.sizes(2, 1)
    kernel, stride = draw.each(2, 1, 2, 3), draw.each(2, 1, 2, 3)
    padding, dilation = draw.each(2, 0, 1, 2), draw.each(2, 1, 1, 2)
    blocks = [
        (n + 2 * p - d * (k - 1) - 1) // s + 1
        for n, p, d, k, s in zip(space, padding, dilation, kernel, stride)
    ]
    draw.require(min(blocks) > 0)
    image = draw.tensor(batch, channels, *space)
    columns = draw.tensor(batch, channels * math.prod(kernel), math.prod(blocks))
    options = {"kernel_size": kernel, "dilation": dilation, "padding": padding, "stride": stride}
    if name == "fold":
        return draw.call(F + "fold", input=columns, output_size=space, **options)
    return draw.call(F + "unfold", input=image, **options)
