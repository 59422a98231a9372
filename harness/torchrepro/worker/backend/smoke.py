"""A first convolution, and the cuDNN files that really answer torch's calls."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re

import torch

_MAPPING = re.compile(r"^(\w+)-(\w+) .*? (/.*/libcudnn[^/\n]*\.so[.\d]*)$", re.MULTILINE)


def convolve(device: str) -> None:
    x = torch.ones(2, 8, 8, 8, device=device, requires_grad=True)
    y = torch.nn.functional.conv2d(x, torch.ones(8, 8, 3, 3, device=device))
    y.sum().backward()
    if abs(y.mean().item() - 72) > 0.1:
        raise RuntimeError(f"a convolution of ones on the {device} gives {y.mean().item()}, not 72")


def load_cudnn_parts() -> None:
    """cuDNN 9 opens its parts on first use. These calls need no GPU."""
    for part in ("Ops", "Cnn", "Adv"):
        check = getattr(ctypes.CDLL(None), f"cudnn{part}VersionCheck", None)
        if check and check() != 0:
            raise RuntimeError(f"cuDNN's {part} library is of another version than the rest")


def cudnn_files() -> list[str]:
    mappings = []
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
        mappings = _MAPPING.findall(maps.read())
    paths = {path for _, _, path in mappings}
    # torch opens its own libcudnn by path even when a preloaded one answers every call.
    if function := getattr(ctypes.CDLL(None), "cudnnGetVersion", None):
        address = ctypes.cast(function, ctypes.c_void_p).value or 0
        answering = {
            path for low, high, path in mappings if int(low, 16) <= address < int(high, 16)
        }
        paths = answering | {path for path in paths if "/libcudnn.so" not in path}
    return sorted(map(os.path.realpath, paths))
