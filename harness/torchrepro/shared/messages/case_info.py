"""What the runner knows of a case, which only the worker can import."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Optional

from torchrepro.shared.messages.stacks import KERNEL_PACKAGES


@dataclass(frozen=True)
class ControlInfo:
    variant: str
    ratio: float
    measure: str


@dataclass(frozen=True)
class VariantInfo:
    name: str = "reported"
    arguments: Mapping[str, Any] = field(default_factory=dict)
    reference: Optional[str] = None
    fresh: bool = False
    threads: int = 2
    devices: tuple[str, ...] = ("cpu", "cuda")
    memory: float = 1.0
    timeout: Optional[float] = None
    heavy: bool = False
    heavy_on: Optional[str] = None
    """The one device on which it is heavy, if it is not so on both."""
    faults_gpu: bool = False
    min_torch: Optional[str] = None
    needs: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    attention: Optional[str] = None
    control: Optional[ControlInfo] = None
    reaches: Mapping[str, str] = field(default_factory=dict)
    compiled: bool = False
    isolate: bool = False
    ranks: int = 1


@dataclass(frozen=True)
class CaseInfo:
    """What the runner knows of a case without importing it."""

    name: str
    path: str
    source_hash: str
    variants: tuple[VariantInfo, ...]
    line: int = 1
    is_script: bool = False
    trigger: str = ""
    source: Optional[str] = None
    symptom: tuple[str, ...] = ()
    family: Optional[str] = None
    kind: str = "bug"
    seen: bool = False
    differs: Optional[str] = None
    workaround: Optional[str] = None

    @property
    def package(self) -> Optional[str]:
        """The kernel package whose fault this is, if it is not torch's."""
        needs = (name.partition(".")[0] for variant in self.variants for name in variant.needs)
        return next((KERNEL_PACKAGES[name] for name in needs if name in KERNEL_PACKAGES), None)

    def variant(self, name: str) -> VariantInfo:
        return {each.name: each for each in self.variants}[name]
