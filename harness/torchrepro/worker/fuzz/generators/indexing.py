"""Gathering, scattering and embeddings, whose indices must fit whatever sizes are drawn."""

from __future__ import annotations

import math

from torchrepro.shared.calls.description import Call
from torchrepro.worker.fuzz.sampler import CallSampler, F, generates


@generates("gather", "scatter_add", "scatter_reduce")
def by_element(name: str, draw: CallSampler) -> Call:
    shape, dim, other = _shapes(draw)
    arguments = {
        "input": draw.tensor(*shape),
        "dim": dim,
        "index": draw.indices(*other, below=shape[dim]),
    }
    if name != "gather":
        arguments["src"] = draw.tensor(*other)
    if name == "scatter_reduce":
        arguments.update(reduce=draw.one("sum", "mean", "amax"), include_self=draw.chance())
    return draw.call(f"torch.{name}", **arguments)


@generates("index_select", "index_add", "index_reduce")
def by_row(name: str, draw: CallSampler) -> Call:
    shape, dim, other = _shapes(draw)
    draw.fits(math.prod(other))
    index = draw.indices(other[dim], below=shape[dim], dtype=draw.one("int64", "int64", "int32"))
    arguments = {"input": draw.tensor(*shape), "dim": dim, "index": index}
    if name != "index_select":
        arguments["source"] = draw.tensor(*other)
    if name == "index_reduce":
        arguments.update(reduce=draw.one("mean", "amax"), include_self=draw.chance())
    return draw.call(f"torch.{name}", **arguments)


@generates("embedding", "embedding_bag", weight=3)
def embedding(name: str, draw: CallSampler) -> Call:
    bags, length, rows, width = draw.size(), draw.size(1), draw.size(1), draw.size(1)
    draw.fits(bags * length * width)
    options: dict[str, object] = {"padding_idx": 0} if draw.chance(0.25) else {}
    if name == "embedding_bag":
        options["mode"] = draw.one("sum", "mean", "max")
        if options["mode"] == "sum" and draw.chance():
            options["per_sample_weights"] = draw.tensor(bags, length)
    if options.get("mode") != "max" and draw.chance(0.15):
        options["scale_grad_by_freq"] = True
    index = draw.indices(bags, length, below=rows, dtype=draw.one("int64", "int32"))
    return draw.call(F + name, input=index, weight=draw.tensor(rows, width), **options)


def _shapes(draw: CallSampler) -> tuple[list[int], int, list[int]]:
    """A shape, an axis of it, and the shape with another size on that axis."""
    shape = draw.sizes(draw.one(1, 2, 2, 3))
    dim = draw.rng.randrange(len(shape))
    return shape, dim, [*shape[:dim], draw.size(), *shape[dim + 1 :]]
