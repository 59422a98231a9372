"""Resizing, warping, padding and shuffling images."""

from __future__ import annotations

import math

from torchrepro.shared.calls.description import Call
from torchrepro.worker.fuzz.sampler import CallSampler, F, generates

_SMOOTH = {1: ("linear",), 2: ("bilinear", "bilinear", "bicubic"), 3: ("trilinear",)}


@generates("interpolate", weight=16)
def interpolate(name: str, draw: CallSampler) -> Call:
    rank = draw.one(1, 2, 2, 2, 3)
    leading, space = [draw.size(), draw.size(1)], draw.sizes(rank, 1)
    mode = draw.one("nearest", "nearest-exact", "area", *_SMOOTH[rank], *_SMOOTH[rank])
    options: dict[str, object] = {}
    if draw.chance(0.7):
        options["size"] = size = [each if draw.chance(0.2) else draw.size(1) for each in space]
    else:
        options["scale_factor"] = scales = draw.each(rank, 0.25, 0.5, 1.0, 1.5, 2.0, 4.0)
        size = [int(each * scale) for each, scale in zip(space, scales)]
    draw.require(min(size) > 0)
    draw.fits(math.prod([*leading, *size]))
    options["mode"] = mode
    if mode in _SMOOTH[rank]:
        options["align_corners"] = draw.chance(0.3)
        if rank == 2 and draw.chance(0.4):
            options["antialias"] = True
    image = draw.tensor(*leading, *space)
    if rank == 2 and mode != "area" and draw.chance(0.12):
        image = draw.tensor(*image.shape, dtype="uint8", within=(0, 255))
    return draw.call(F + name, input=image, **options)


@generates("grid_sample", weight=8)
def grid_sample(name: str, draw: CallSampler) -> Call:
    rank = draw.one(2, 2, 3)
    batch, channels = draw.size(), draw.size(1)
    space, result = draw.sizes(rank, 1), draw.sizes(rank, 1)
    draw.fits(batch * channels * math.prod(result))
    return draw.call(
        F + name,
        input=draw.tensor(batch, channels, *space),
        grid=draw.tensor(batch, *result, rank, within=(-1.2, 1.2)),
        mode=draw.one("bilinear", "bilinear", "nearest", "bicubic" if rank == 2 else "bilinear"),
        padding_mode=draw.one("zeros", "zeros", "border", "reflection"),
        align_corners=draw.chance(),
    )


@generates("affine_grid", weight=1)
def affine_grid(name: str, draw: CallSampler) -> Call:
    rank = draw.one(2, 3)
    batch, space = draw.size(1), draw.sizes(rank, 2)
    draw.fits(batch * math.prod(space))
    theta = draw.tensor(batch, rank, rank + 1)
    return draw.call(F + name, theta=theta, size=[batch, 1, *space], align_corners=draw.chance())


@generates("pad", weight=5)
def pad(name: str, draw: CallSampler) -> Call:
    leading, space = [draw.size(), draw.size(1)], draw.sizes(draw.one(1, 2, 3), 1)
    mode = draw.one("reflect", "reflect", "replicate", "replicate", "circular", "constant")
    amounts = []
    for size in reversed(space):
        most = min(size - 1 if mode == "reflect" else size, 4)
        amounts += [draw.rng.randint(-1 if size > 3 else 0, most) for _ in range(2)]
    return draw.call(F + name, input=draw.tensor(*leading, *space), pad=amounts, mode=mode)


@generates("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", weight=1)
def shuffle(name: str, draw: CallSampler) -> Call:
    factor = draw.one(1, 2, 3)
    parameter, powers = {
        "pixel_shuffle": ("upscale_factor", (0, 2, 0, 0)),
        "pixel_unshuffle": ("downscale_factor", (0, 0, 1, 1)),
        "channel_shuffle": ("groups", (0, 1, 0, 0)),
    }[name]
    shape = [draw.size() * factor**power for power in powers]
    return draw.call(F + name, input=draw.tensor(*shape), **{parameter: factor})
