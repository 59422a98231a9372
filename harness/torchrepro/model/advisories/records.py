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


class Versions(NamedTuple):
    """The part of a stack that an upgrade changes. A part that is None is left out of account."""

    torch: Version | None
    cudnn: Version | None = None

    @classmethod
    def of(cls, stack: Stack, mode: str) -> Versions:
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

    def within(self, other: Versions) -> Versions:
        """Only the parts that `other` has too."""
        return Versions(self.torch if other.torch else None, self.cudnn if other.cudnn else None)

    @property
    def order(self) -> tuple[Version, Version]:
        return self.torch or _UNREADABLE, self.cudnn or _UNREADABLE

    def __str__(self) -> str:
        parts = [f"{self.torch or ''}", f"cuDNN {self.cudnn}" if self.cudnn else ""]
        return " with ".join(filter(None, parts))

    def _shared(self, other: Versions) -> list[tuple[Version, Version]]:
        return [(a, b) for a, b in zip(self, other, strict=True) if a and b]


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
    judge: int
    failure: Failure | None = None
    matches_report: bool = False

    @property
    def setting(self) -> tuple[str, str, str]:
        """Only within one setting does a change of result tell of a change of version."""
        return self.variant, self.mode, self.hardware

    def without_cudnn(self) -> Sighting:
        return replace(self, versions=Versions(self.versions.torch))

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
