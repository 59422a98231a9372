"""The part that a tensor plays in a call. A kernel tends to treat alike all tensors of one role."""

from __future__ import annotations

import re

from torchrepro.shared.calls.description import Call

OUT, VECTOR, DATA = "out", "a vector", "its data"


def of(call: Call, name: str) -> str:
    """A name that the call lacks, as of an upstream gradient, is taken for its data."""
    if re.fullmatch(r"out\d*", name):
        return OUT
    is_first = name == next(iter(call.tensors), None)
    is_parameter = name in call.tensors and not (is_first or call.source)
    return VECTOR if is_parameter and len(call.tensors[name].shape) == 1 else DATA
