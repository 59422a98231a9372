"""An advisory, and the published results that it rests on."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from torchrepro.model.cells import modes
from torchrepro.model.cells.failures import Failure
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Stack

_UNREADABLE = Version("0")


class Release(NamedTuple):
    package: str
    version: Version

    def __str__(self) -> str:
        return f"{self.package} {self.version}"


class Versions(NamedTuple):
    """The part of a stack that an upgrade changes. A part that is None is left out of account."""

    torch: Version | None
    cudnn: Version | None = None
    package: Release | None = None
    """For a fault of a package, which has no other part."""

    @classmethod
    def of(cls, stack: Stack, mode: str, package: str | None = None) -> Versions:
        if package:
            installed = stack.packages.get(package)
            return cls(None, package=Release(package, release(installed)) if installed else None)
        uses_cudnn = mode in modes.MODES and modes.MODES[mode].cudnn
        return cls(
            release(stack.torch), release(stack.cudnn) if uses_cudnn and stack.cudnn else None
        )

    def is_at_most(self, other: Versions) -> bool:
        """A newer torch with an older cuDNN is neither before nor after."""
        return all(mine <= theirs for mine, theirs in self._shared(other))

    def is_same(self, other: Versions) -> bool:
        return all(mine == theirs for mine, theirs in self._shared(other))

    def is_before(self, other: Versions) -> bool:
        return self.is_at_most(other) and not self.is_same(other)

    def bears_on(self, other: Versions) -> bool:
        return bool(self._shared(other))

    def within(self, other: Versions) -> Versions:
        """Only the parts that `other` has too."""
        return Versions(
            other.torch and self.torch, other.cudnn and self.cudnn, other.package and self.package
        )

    @property
    def order(self) -> tuple[Version, Version]:
        main = self.package.version if self.package else self.torch
        return main or _UNREADABLE, self.cudnn or _UNREADABLE

    def __str__(self) -> str:
        parts = [f"{self.package or self.torch or ''}", f"cuDNN {self.cudnn}" if self.cudnn else ""]
        return " with ".join(filter(None, parts))

    def _shared(self, other: Versions) -> list[tuple[Version, Version]]:
        pairs = [(self.torch, other.torch), (self.cudnn, other.cudnn)]
        if self.package and other.package and self.package.package == other.package.package:
            pairs.append((self.package.version, other.package.version))
        return [(a, b) for a, b in pairs if a and b]


@functools.cache
def release(version: str) -> Version:
    """Without the marks of its build. A nightly stays before its release, whose fix it may lack."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return _UNREADABLE
    if parsed.is_prerelease:
        return Version(parsed.public)
    return Version(".".join(map(str, (*parsed.release, 0, 0)[:3])))


def hardware_of(stack: Stack, device: str) -> str:
    """A GPU's model, or a processor's vector instructions, which choose its kernels."""
    return (stack.gpu if device == "cuda" else stack.cpu_isa or stack.cpu) or "unknown"


class ModeFamily(NamedTuple):
    """The modes that share their faults: those of one device, either eager or compiled."""

    device: str
    compiled: bool

    @classmethod
    def of(cls, mode: str) -> ModeFamily:
        return cls(modes.device_of(mode), mode in modes.MODES and modes.MODES[mode].compiled)

    def __str__(self) -> str:
        return self.device.upper() + (", compiled" if self.compiled else "")


@dataclass(frozen=True)
class Sighting:
    """What a cell did in a published run: a failure, or a pass with every value checked."""

    variant: str
    mode: str
    hardware: str
    versions: Versions
    failure: Failure | None = None
    matches_report: bool = False

    @property
    def setting(self) -> tuple[str, str, str]:
        """Only within one setting does a change of result tell of a change of version."""
        return self.variant, self.mode, self.hardware

    def without_cudnn(self) -> Sighting:
        return replace(self, versions=self.versions._replace(cudnn=None))

    @property
    def is_silent(self) -> bool:
        return self.failure is not None and self.failure.kind is Outcome.WRONG


@dataclass(frozen=True)
class Advisory:
    case: str
    file: str
    """Its folder and file name."""
    source: str | None
    trigger: str
    workaround: str | None
    sightings: tuple[Sighting, ...]
    """They are kept for each variant and family of modes that failed somewhere."""
    crash_messages: tuple[str, ...] = ()
    """The last words of its crashes, whose signatures have only a signal."""

    @property
    def package(self) -> str | None:
        """The package by whose releases it goes, if not by torch's."""
        first = self.sightings[0].versions.package if self.sightings else None
        return first.package if first else None

    @property
    def failures(self) -> list[Sighting]:
        return [each for each in self.sightings if each.failure]

    @property
    def is_silent(self) -> bool:
        return any(each.is_silent for each in self.sightings)

    @property
    def is_seen(self) -> bool:
        """Whether a published failure has the symptom of the report."""
        return any(each.matches_report for each in self.sightings)

    def sightings_like(self, variant: str, family: ModeFamily) -> list[Sighting]:
        return [
            s for s in self.sightings if s.variant == variant and ModeFamily.of(s.mode) == family
        ]


@dataclass(frozen=True)
class Advisories:
    by_case: Mapping[str, Advisory] = field(default_factory=dict)
    runs: tuple[str, ...] = ()
    """The ids of the runs that they were derived from."""
    torch: tuple[Version, ...] = ()
    cudnn: tuple[Version, ...] = ()
    """The releases that those runs measured, oldest first."""

    @property
    def packages(self) -> dict[str, list[Version]]:
        """The measured releases of each package that has an advisory, oldest first."""
        found: dict[str, list[Version]] = {}
        seen = {s.versions.package for each in self.by_case.values() for s in each.sightings}
        for package, version in sorted(filter(None, seen)):
            found.setdefault(package, []).append(version)
        return found
