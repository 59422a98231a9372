"""Environments, built on demand and cached."""

from torchrepro.services.environments.additions import (
    packages_of,
    releases,
    requirement,
    with_packages,
)
from torchrepro.services.environments.building import available, prepare
from torchrepro.services.environments.lookup import find, find_ladder, listed
from torchrepro.services.environments.requirement_files import requirements_in

__all__ = [
    "available",
    "find",
    "find_ladder",
    "listed",
    "packages_of",
    "prepare",
    "releases",
    "requirement",
    "requirements_in",
    "with_packages",
]
