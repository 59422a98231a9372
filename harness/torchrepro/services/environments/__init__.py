"""Environments, built on demand and cached."""

from torchrepro.model.text import Progress
from torchrepro.services.environments.additions import requirement, with_packages
from torchrepro.services.environments.building import available, prepare
from torchrepro.services.environments.lookup import find, find_ladder, listed

__all__ = [
    "Progress",
    "available",
    "find",
    "find_ladder",
    "listed",
    "prepare",
    "requirement",
    "with_packages",
]
