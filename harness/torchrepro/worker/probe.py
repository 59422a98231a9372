"""What the stack under test really is."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import os
import platform
import re
import warnings
from typing import Any

import torch

_GIB = 1 << 30


def probe() -> dict[str, Any]:
    config = torch.__config__.show()
    gpus, problem = _gpus()
    return {
        "stack": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "torchvision": _installed("torchvision"),
            "cuda": torch.version.cuda,
            "cudnn": _cudnn(),
            "onednn": _search(r"(?:MKL-DNN|oneDNN) v([\d.]+)", config),
            "driver": _driver() if gpus else None,
            "gpu": gpus[0]["name"] if gpus else None,
            "capability": gpus[0]["capability"] if gpus else None,
            "cpu": _cpu(),
            "cpu_isa": _search(r"CPU capability usage: (.+)", config),
            "platform": f"{platform.system()} {platform.machine()}",
        },
        "gpus": gpus,
        "cuda_problem": problem,
        "torch_file": os.path.realpath(torch.__file__),
    }


def _gpus() -> tuple[list[dict[str, Any]], str | None]:
    """The GPUs on which a kernel really runs, or why there are none."""
    if not torch.version.cuda:
        return [], "this torch was built without CUDA"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if not torch.cuda.is_available():
                return [], str(caught[0].message) if caught else "torch sees no GPU"
            return [_gpu(index) for index in range(torch.cuda.device_count())], None
        except Exception as error:
            return [], f"{type(error).__name__}: {error}"


def _gpu(index: int) -> dict[str, Any]:
    properties = torch.cuda.get_device_properties(index)
    torch.ones(1, device=f"cuda:{index}").add(1).item()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    selector = visible.split(",")[index].strip() if visible else str(index)
    return {
        "name": properties.name,
        "selector": selector,
        "identity": str(getattr(properties, "uuid", selector)),
        "capability": f"{properties.major}.{properties.minor}",
        "total_gib": properties.total_memory / _GIB,
        "free_gib": torch.cuda.mem_get_info(index)[0] / _GIB,
    }


def _cudnn() -> str | None:
    """The library that is loaded. `cudnn.version()` raises if it is older than torch's own."""
    try:
        return ".".join(map(str, torch._C._cudnn.getRuntimeVersion()))
    except (AttributeError, RuntimeError):
        return None


def _driver() -> str | None:
    with contextlib.suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        text = ctypes.create_string_buffer(96)
        if nvml.nvmlInit_v2() == 0 and nvml.nvmlSystemGetDriverVersion(text, len(text)) == 0:
            return text.value.decode()
    return None


def _cpu() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        if name := _search(r"model name\s*: (.+)", file.read(1 << 14)):
            return name
    return platform.processor() or platform.machine()


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _search(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text)
    return found[1].strip() if found else None
