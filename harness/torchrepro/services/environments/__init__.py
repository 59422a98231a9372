"""Environments, built on demand and cached."""

from torchrepro.services.environments.building import Progress, available, prepare
from torchrepro.services.environments.finding import find, find_ladder, listed

__all__ = ["Progress", "available", "find", "find_ladder", "listed", "prepare"]
