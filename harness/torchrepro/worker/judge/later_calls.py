"""Calling a step again, to see whether it keeps giving what it gave at first."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field

import torch

from torchrepro.worker.backend import memory
from torchrepro.worker.cases import outputs
from torchrepro.worker.cases.outputs import Output
from torchrepro.worker.cases.spec import Step
from torchrepro.worker.judge.compare import magnitudes

MOST_CALLS = 4
"""With the first. Some faults of compiled code need a third or a fourth."""
_SHORT_S = 0.1


@dataclass
class LaterCalls:
    first: dict[str, Output]
    count: int = 1
    """How many calls there have been."""
    furthest: dict[str, Output] | None = None
    """The outputs that differed most from the first call's, if any differed."""
    furthest_call: int = 0
    error: Exception | None = None
    quickest_s: float = math.inf
    """Of the later calls, on a CPU."""
    _distance: float = field(default=0.0, repr=False)

    def make(self, step: Step, device: str, *, is_compiled: bool = False) -> None:
        """Call the step with NaN in its fresh memory: once, or a few times if it is short.

        A compiled step may be slow only because it compiles again, so it always gets every call.
        """
        try:
            while self.count < MOST_CALLS:
                self.count += 1
                start = time.perf_counter()
                with memory.fresh_memory_as_nan(device):
                    returned = step()
                self.quickest_s = min(self.quickest_s, time.perf_counter() - start)
                self.see(returned, self.count)
                del returned
                if time.perf_counter() - start > _SHORT_S and not is_compiled:
                    return
        except Exception as error:
            self.error = error

    def see(self, returned: object, call: int) -> None:
        later = outputs.snapshot(returned)
        distance = distance_between(self.first, later)
        if distance > self._distance:
            self.furthest, self.furthest_call, self._distance = later, call, distance


def distance_between(one: dict[str, Output], other: dict[str, Output]) -> float:
    """0 if they are equal, and infinite if a NaN or a shape is new."""
    if one.keys() != other.keys():
        return math.inf
    return max((difference(one[name].values, other[name].values) for name in one), default=0.0)


def difference(one: torch.Tensor, other: torch.Tensor) -> float:
    """The largest difference of an element, relative to the sizes of the two."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return math.inf
    other = other.to(one.device)
    if torch.equal(one, other):
        return 0.0
    floor, largest = magnitudes.typical(one), 0.0
    for window in magnitudes.windows(one):
        a, b = one[window].double(), other[window].double()
        if not torch.equal(a.isnan(), b.isnan()):
            return math.inf
        gaps = ((a - b).abs_() / (a.abs() + b.abs() + floor)).nan_to_num_(1.0)
        largest = max(largest, gaps.masked_fill_((a == b) | a.isnan(), 0).max().item())
    return largest
