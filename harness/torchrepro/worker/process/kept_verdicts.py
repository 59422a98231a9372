"""A cell's verdict from an earlier run, which stands while its outputs are the same bit for bit.

The runner names the file for the case's source, the seed, the mode, and every file of torch and of
the judge. So equal outputs would meet an equal reference, and judging them again would add nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass

from torchrepro.shared.codec import decode, encode
from torchrepro.shared.messages.outcomes import Result
from torchrepro.worker.backend.kernels import Observed
from torchrepro.worker.judge.later_calls import LaterCalls

_MOST_ELEMENTS = 1 << 28  # More would take seconds to hash.


@dataclass(frozen=True)
class CellVerdict:
    result: Result
    notes: tuple[str, ...]


def kept_or(
    judge: Callable[[], CellVerdict], path: str | None, calls: LaterCalls, observed: Observed
) -> CellVerdict:
    if path is None or (evidence := _digest(calls, observed)) is None:
        return judge()
    with contextlib.suppress(OSError, ValueError, KeyError), open(path) as file:
        return decode(CellVerdict, json.load(file)[evidence])
    judged = judge()
    # What left a cell unchecked, such as a shortage of memory, may be gone by the next run.
    if judged.result.checked:
        with contextlib.suppress(OSError):
            with open(part := f"{path}.{os.getpid()}", "w") as file:
                json.dump({evidence: encode(judged)}, file)
            os.replace(part, path)
    return judged


def _digest(calls: LaterCalls, observed: Observed) -> str | None:
    """Of all that the judge is given of the cell."""
    outputs = [*calls.first.items(), *(calls.furthest or {}).items()]
    if sum(each.values.numel() for _, each in outputs) > _MOST_ELEMENTS:
        return None
    seen = (observed.kernels, sorted(observed.precisions), calls.furthest_call)
    layouts = [(name, each.dtype, each.values.shape) for name, each in outputs]
    hashed = hashlib.sha256(repr((seen, layouts)).encode())
    for _, each in outputs:
        dense = each.values.cpu().contiguous()
        if size := dense.numel() * dense.element_size():
            hashed.update((ctypes.c_char * size).from_address(dense.data_ptr()))
    return hashed.hexdigest()
