"""Matrix products."""

from __future__ import annotations

import math

from torchrepro.shared.calls.description import Call
from torchrepro.worker.fuzz.sampler import CallSampler, F, generates

# Each tensor's axes, by letter. A parameter named `input` of a sum may be broadcast.
_FORMS = {
    "mm": {"input": "mk", "mat2": "kn"},
    "bmm": {"input": "bmk", "mat2": "bkn"},
    "mv": {"input": "mk", "vec": "k"},
    "dot": {"input": "k", "tensor": "k"},
    "addmm": {"input": "mn", "mat1": "mk", "mat2": "kn"},
    "addmv": {"input": "m", "mat": "mk", "vec": "k"},
    "addr": {"input": "mn", "vec1": "m", "vec2": "n"},
    "baddbmm": {"input": "bmn", "batch1": "bmk", "batch2": "bkn"},
    "addbmm": {"input": "mn", "batch1": "bmk", "batch2": "bkn"},
}


@generates(*_FORMS, weight=3)
def product(name: str, draw: CallSampler) -> Call:
    form = _FORMS[name]
    sizes = {letter: draw.size() for letter in sorted(set("".join(form.values())))}
    draw.work(math.prod(sizes.values()))
    draw.fits(math.prod(size for letter, size in sizes.items() if letter != "k"))
    if draw.chance(0.1):
        draw.dtype = "complex64"
    shapes = {parameter: [sizes[each] for each in axes] for parameter, axes in form.items()}
    options = {}
    if len(form) == 3:
        shapes["input"] = [size if draw.chance(0.8) else 1 for size in shapes["input"]]
        options = {"beta": draw.one(0, 1, 1, 0.5), "alpha": draw.one(1, 1, -2)}
    tensors = {parameter: draw.tensor(*shape) for parameter, shape in shapes.items()}
    return draw.call(f"torch.{name}", **tensors, **options)


@generates("matmul", "linear", weight=4)
def broadcast_product(name: str, draw: CallSampler) -> Call:
    batch, (rows, inner, columns) = draw.sizes(draw.one(0, 1, 1, 2)), draw.sizes(3)
    draw.work(math.prod(batch) * rows * inner * columns)
    draw.fits(math.prod(batch) * rows * columns)
    left = draw.tensor(*batch, rows, inner)
    if name == "linear":
        bias = draw.maybe(draw.tensor(columns))
        return draw.call(F + name, input=left, weight=draw.tensor(columns, inner), bias=bias)
    other = [size if draw.chance(0.7) else 1 for size in batch][draw.one(0, 0, 1, 2) :]
    right = draw.tensor(*other, inner, columns) if draw.chance(0.85) else draw.tensor(inner)
    return draw.call("torch.matmul", input=left, other=right)
