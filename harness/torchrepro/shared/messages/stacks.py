"""What a cell runs on: the software, the device and the backend's flags."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

KERNEL_PACKAGES = {"liger_kernel": "liger-kernel", "fla": "fla-core"}
"""The packages that bundled cases are about, by their modules. A stack records their releases."""
PACKAGES = (*KERNEL_PACKAGES.values(), "triton")


@dataclass(frozen=True)
class Mode:
    """A device and its backend flags."""

    name: str
    device: str
    onednn: bool = True
    cudnn: bool = False
    benchmark: bool = False
    deterministic: bool = False
    tf32: bool = True
    default: bool = True
    compiled: bool = False

    @property
    def expects_cudnn(self) -> bool:
        """Whether a cell that never reaches cuDNN misses the point of this mode."""
        return self.cudnn and not self.compiled


@dataclass(frozen=True)
class Stack:
    torch: str
    python: Optional[str] = None
    torchvision: Optional[str] = None
    cuda: Optional[str] = None
    cudnn: Optional[str] = None
    onednn: Optional[str] = None
    driver: Optional[str] = None
    gpu: Optional[str] = None
    capability: Optional[str] = None
    cpu: Optional[str] = None
    cpu_isa: Optional[str] = None
    platform: Optional[str] = None
    liger_kernel: Optional[str] = None
    fla_core: Optional[str] = None
    triton: Optional[str] = None
    """Only beside one of the kernel packages, whose kernels it compiles."""

    @property
    def packages(self) -> dict[str, str]:
        """The releases of Triton and of the kernel packages that are installed."""
        found = {name: getattr(self, name.replace("-", "_")) for name in PACKAGES}
        return {name: version for name, version in found.items() if version}

    @property
    def processor(self) -> str:
        return f"{self.cpu or 'unknown CPU'}" + (f" ({self.cpu_isa})" if self.cpu_isa else "")

    def brief(self, device: str) -> str:
        """The parts that matter on one device."""
        if device == "cuda":
            return f"torch {self.torch}, cuDNN {self.cudnn or 'absent'}, {self.gpu or 'no GPU'}"
        return f"torch {self.torch}, oneDNN {self.onednn or 'absent'}, {self.processor}"

    def lines(self) -> list[str]:
        software = {
            "Python": self.python,
            "torch": self.torch,
            "torchvision": self.torchvision,
            "CUDA": self.cuda,
            "cuDNN": self.cudnn,
            "oneDNN": self.onednn,
            **self.packages,
        }
        gpu = f"{self.gpu}, driver {self.driver or 'unknown'}" if self.gpu else "no GPU"
        versions = ", ".join(f"{name} {value}" for name, value in software.items() if value)
        return [versions, f"{self.processor}, {gpu}"]


@dataclass(frozen=True)
class Device:
    identity: str
    total_gib: float
    free_gib: float
    name: str = "CPU"
    selector: str = ""
    """Its entry in CUDA_VISIBLE_DEVICES."""
    cores: int = 0
    """Of a CPU."""
