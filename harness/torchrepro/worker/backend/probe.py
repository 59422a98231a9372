"""What the stack under test really is."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import os
import platform
import re
import warnings

import torch

from torchrepro.shared.messages.endings import GpuUsed
from torchrepro.shared.messages.stacks import KERNEL_PACKAGES, Device, Stack
from torchrepro.shared.messages.tasks import Probed
from torchrepro.worker.backend import smoke

_GIB = 1 << 30
_AVX512 = {"avx512vl", "avx512bw", "avx512dq"}
"""What torch asks of a processor before it uses its AVX-512 kernels."""


def probe(*, smoke_test: bool, try_gpus: bool = True) -> Probed:
    config = torch.__config__.show()
    gpus, problem = _gpus() if try_gpus else ([], None)
    packages = {name.replace("-", "_"): _installed(name) for name in KERNEL_PACKAGES.values()}
    stack = Stack(
        python=platform.python_version(),
        torch=str(torch.__version__),
        torchvision=_installed("torchvision"),
        cuda=torch.version.cuda,
        cudnn=None if _rocm() else cudnn_version(),  # Under ROCm, MIOpen answers for cuDNN.
        onednn=_search(r"(?:MKL-DNN|oneDNN) v([\d.]+)", config),
        driver=_driver() if gpus else None,
        gpu=gpus[0].name if gpus else None,
        capability=_capability(0) if gpus else None,
        cpu=_cpu(),
        cpu_isa=_vector_instructions(config),
        platform=f"{platform.system()} {platform.machine()}",
        triton=_installed("triton") if any(packages.values()) else None,
        **packages,
    )
    if smoke_test:
        smoke.load_cudnn_parts()
        for device in ("cpu", "cuda") if gpus else ("cpu",):
            smoke.convolve(device)
    torch_file = os.path.realpath(torch.__file__)
    cudnn_files = tuple(smoke.cudnn_files())
    return Probed(stack, torch_file, tuple(gpus), problem, cudnn_files, is_rocm=bool(_rocm()))


def gpu_in_use() -> GpuUsed:
    index = torch.cuda.current_device()
    return GpuUsed(torch.cuda.get_device_name(index), _capability(index), _driver())


def _capability(index: int) -> str:
    return ".".join(map(str, torch.cuda.get_device_capability(index)))


def _gpus() -> tuple[list[Device], str | None]:
    """The GPUs on which a kernel really runs, or why there are none."""
    if _rocm():
        return [], f"this torch is built for ROCm {_rocm()}, whose GPUs torchrepro does not support"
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


def _rocm() -> str | None:
    return getattr(torch.version, "hip", None)


def _gpu(index: int) -> Device:
    properties = torch.cuda.get_device_properties(index)
    torch.ones(1, device=f"cuda:{index}").add(1).item()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    selector = visible.split(",")[index].strip() if visible else str(index)
    return Device(
        identity=str(getattr(properties, "uuid", selector)),
        total_gib=properties.total_memory / _GIB,
        free_gib=torch.cuda.mem_get_info(index)[0] / _GIB,
        name=properties.name,
        selector=selector,
    )


def cudnn_version() -> str | None:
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
    return _of_the_cpu("model name") or platform.processor() or platform.machine()


def _vector_instructions(config: str) -> str | None:
    """Before 2.1 torch says AVX2 on a processor with AVX-512, which oneDNN and MKL do use."""
    own = _search(r"CPU capability usage: (.+)", config)
    has_more = set((_of_the_cpu("flags") or "").split()) >= _AVX512
    is_held_back = own == "AVX2" and has_more and not os.environ.get("ATEN_CPU_CAPABILITY")
    return "AVX512" if is_held_back else own


def _of_the_cpu(field: str) -> str | None:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        return _search(rf"(?m)^{field}\s*: (.+)", file.read(1 << 14))
    return None


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _search(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text)
    return found[1].strip() if found else None
