"""Finding the version that broke, fixed or slowed a case."""

from torchrepro.features.bisect.bisector import bisect
from torchrepro.features.bisect.results import PART_NAMES, Bisection
from torchrepro.features.bisect.trials import Request, versions_between

__all__ = ["PART_NAMES", "Bisection", "Request", "bisect", "versions_between"]
