"""What the harness knows of a case without importing it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from torchrepro.model.errors import UserError, unknown

HEAVY_GIB = 8


@dataclass(frozen=True)
class ControlInfo:
    variant: str
    ratio: float
    measure: str


@dataclass(frozen=True)
class VariantInfo:
    name: str = "reported"
    arguments: Mapping[str, Any] = field(default_factory=dict)
    reference: str | None = None
    fresh: bool = False
    threads: int = 2
    devices: tuple[str, ...] = ("cpu", "cuda")
    memory: float = 1.0
    timeout: float | None = None
    heavy: bool = False
    heavy_on: str | None = None
    """The one device on which it is heavy, if it is not so on both."""
    faults_gpu: bool = False
    min_torch: str | None = None
    needs: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    attention: str | None = None
    control: ControlInfo | None = None
    reaches: Mapping[str, str] = field(default_factory=dict)

    def on_request(self, device: str) -> tuple[str, ...]:
        """The markers for which this variant's cells on `device` run only when asked for."""
        if device not in self.devices:
            return ()
        is_heavy = self.heavy or self.heavy_on == device or self.memory > HEAVY_GIB
        heavy = ("heavy",) if is_heavy else ()
        return heavy + (("faults_gpu",) if self.faults_gpu and device == "cuda" else ())


@dataclass(frozen=True)
class CaseInfo:
    name: str
    path: str
    source_hash: str
    variants: tuple[VariantInfo, ...]
    line: int = 1
    is_script: bool = False
    trigger: str = ""
    source: str | None = None
    symptom: tuple[str, ...] = ()
    family: str | None = None
    kind: str = "bug"
    seen: bool = False
    differs: str | None = None
    workaround: str | None = None

    @property
    def file(self) -> str:
        """Its folder and file name: enough to find it, and safe to publish."""
        return PurePath(*PurePath(self.path).parts[1:][-2:]).as_posix()

    def variant(self, name: str) -> VariantInfo:
        for variant in self.variants:
            if variant.name == name:
                return variant
        names = [each.name for each in self.variants]
        raise UserError(f"{self.name}: {unknown('variant', name, names)}")


def labels(cases: Sequence[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """A distinct label for each (path, name): the name, after as much of its path as it takes."""
    found = {each: each[1] for each in cases}
    for depth in range(1, max((len(PurePath(path).parts) for path, _ in cases), default=0) + 1):
        taken = Counter(found.values())
        for (path, name), label in found.items():
            if taken[label] > 1:
                file = PurePath(path)
                twins = sum(PurePath(p).parent == file.parent and n == name for p, n in found)
                parts = (*file.parts[1:-1], *([file.stem] if twins > 1 else []))
                found[path, name] = "/".join([*parts[-depth:], name])
    return found
