"""Letting the function mode see the calls inside attention layers and `autograd.grad`.

Each of them asks `has_torch_function`, to which any function mode makes the answer yes. A layer
then leaves its fused path, and a function hands itself to the mode as one call.
"""

from __future__ import annotations

from typing import Any

import torch

from torchrepro.worker.watch import modes, patches


class _IgnoringOurMode:
    """It is equal to the original, by which the compiler looks up how to trace it."""

    def __init__(self) -> None:
        self._original = torch.overrides.has_torch_function
        if hasattr(torch.jit, "script"):
            torch.jit._builtins._register_builtin(self, "aten::has_torch_function")

    def __call__(self, arguments: Any) -> Any:
        if patches.is_compiling():
            return self._original(arguments)
        put_back = modes.take_off(operators=False)
        try:
            return self._original(arguments)
        finally:
            put_back()

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)


_STAND_IN = _IgnoringOurMode()
"""It is never freed, since TorchScript knows built-in functions by their address."""


def show(patch: patches.Patches) -> None:
    for home in (torch.overrides, torch.nn.functional, torch.autograd):
        patch.replace(home, "has_torch_function", lambda _: _STAND_IN)
