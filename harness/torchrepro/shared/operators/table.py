"""The table of operators, by exact name with the namespace.

A row gives traits to several operators, and an operator has those of all its rows. Braces list
alternatives, as in a shell. A bare name is aten's, and `torch::` marks a function of torch's that
is no operator. In-place, `out=` and foreach forms share the row of the plain form.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

from torchrepro.shared.operators import names
from torchrepro.shared.operators.rows import collectives, draws, judging, kinds, sampling
from torchrepro.shared.operators.traits import Family, Kind, Traits

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "symm_mem")
_BOOKKEEPING = ("profiler", "prim")
_TORCHS = (
    *("prims", "quantized", "_quantized", "quantization", "sparse", "mkldnn", "mkldnn_prepacked"),
    *("mkl", "onednn", "inductor", "fsdp", "streams", "debugprims", "_c10d_functional_autograd"),
)
_PARTS = (kinds, judging, sampling, draws, collectives)
_SPATIAL = (Family.CONVOLUTION, Family.POOLING, Family.UNPOOLING, Family.RESAMPLING)
_PRIVATE = re.compile(r"_(?!_|foreach|fused)|(native|cudnn|mkldnn|slow|thnn)_")


def _expanded(pattern: str) -> Iterator[str]:
    if braces := re.search(r"\{([^{}]*)\}", pattern):
        for each in braces[1].split(","):
            yield from _expanded(pattern[: braces.start()] + each + pattern[braces.end() :])
    else:
        yield pattern if "::" in pattern else f"aten::{pattern}"


def _merged() -> dict[str, dict[str, Any]]:
    table: dict[str, dict[str, Any]] = {}
    for patterns, row in (e for part in _PARTS for e in part.ROWS):
        given = {k: v for k, v in vars(row).items() if v != getattr(Traits, k)}
        for key in {key for pattern in patterns.split() for key in _expanded(pattern)}:
            own = table.setdefault(key, {})
            assert own.keys() & given.keys() <= {"noise"}, f"two rows disagree about {key}"
            own.update(given, noise=own.get("noise", ()) + row.noise)
    return table


TABLE = _merged()


@functools.lru_cache(maxsize=8192)
def traits_of(operator: str) -> Traits:
    """Of `aten::add_`, `aten.add_.Tensor`, `torch.linalg.svd`, or a bare name of torch's."""
    namespace, name = names.split(operator)
    if namespace not in ("aten", "torch"):
        kind = Kind.VIEW if namespace in _BOOKKEEPING else Kind.GENERAL
        is_custom = namespace not in (*_COLLECTIVES, *_BOOKKEEPING, *_TORCHS)
        row = TABLE.get(f"{namespace}::{names.base(name)}", {})
        return Traits(kind, **row, is_collective=namespace in _COLLECTIVES, is_custom=is_custom)
    base = names.base(name)
    row = TABLE.get(f"{namespace}::{base}") or TABLE.get(f"aten::{base}", {})
    # These three follow from the way in which torch names its own operators.
    is_backward = "backward" in base.split("_")
    rank = re.search(r"([123])d(_|$)", base) if row.get("family") in _SPATIAL else None
    return Traits(
        **row,
        rank=int(rank[1]) if rank else 0,
        is_backward=is_backward,
        is_private=is_backward or bool(_PRIVATE.match(name)),
    )


def plain_name(function: str) -> str:
    """One name for the forms of a function, such as `flip`, `__iadd__` or `linalg_det`."""
    return traits_of(function).alias_of or names.without_forms(function)


def kin_of(operator: str) -> str:
    """One name for the functions that share their kernels, such as `conv1d` and `conv2d`."""
    return traits_of(operator).kin or names.without_rank(operator)
