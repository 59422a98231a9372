"""Finding the version that broke, fixed or slowed a case."""

from torchrepro.features.bisect.findings import Bisection, Flip, Side
from torchrepro.features.bisect.hunt import bisect
from torchrepro.features.bisect.trials import Request

__all__ = ["Bisection", "Flip", "Request", "Side", "bisect"]
