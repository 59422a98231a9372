"""Finding the version that broke, fixed or slowed a case or a command."""

from torchrepro.features.bisect.bisector import bisect
from torchrepro.features.bisect.results import Bisection
from torchrepro.features.bisect.trials import Request, versions_between

__all__ = ["Bisection", "Request", "bisect", "versions_between"]
