"""A first convolution, and the cuDNN files that it really loads."""

from __future__ import annotations

import contextlib
import os
import re

import torch


def convolve(device: str) -> None:
    x = torch.ones(2, 8, 8, 8, device=device, requires_grad=True)
    y = torch.nn.functional.conv2d(x, torch.ones(8, 8, 3, 3, device=device))
    y.sum().backward()
    if abs(y.mean().item() - 72) > 0.1:
        raise RuntimeError(f"a convolution of ones on the {device} gives {y.mean().item()}, not 72")


def cudnn_files() -> list[str]:
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
        paths = re.findall(r" (/.*/libcudnn[^/\n]*\.so[.\d]*)$", maps.read(), re.MULTILINE)
        return sorted({os.path.realpath(path) for path in paths})
    return []
