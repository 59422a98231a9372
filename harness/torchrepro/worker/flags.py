"""Setting torch's backend switches for a mode, and for the reference."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_ATTENTION = {"cudnn": "cudnn", "flash": "flash", "efficient": "mem_efficient", "math": "math"}


def apply(mode: Mapping[str, Any], attention: str | None = None) -> None:
    """Set only what the mode changes, so that the rest stays at this torch's defaults."""
    torch.backends.mkldnn.enabled = mode["onednn"]
    torch.backends.cudnn.enabled = mode["cudnn"]
    torch.backends.cudnn.benchmark = mode["benchmark"]
    torch.backends.cudnn.deterministic = mode["deterministic"]
    if not mode["tf32"]:
        torch.backends.cudnn.allow_tf32 = False
    if not mode["cudnn"]:
        _allow_attention({"cudnn": False})  # Attention ignores `cudnn.enabled`.
    if attention and mode["device"] == "cuda" and (mode["cudnn"] or attention != "cudnn"):
        _allow_attention({name: name == attention for name in _ATTENTION})


def can_pin(attention: str) -> bool:
    return hasattr(torch.backends.cuda, f"enable_{_ATTENTION[attention]}_sdp")


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Native kernels, math attention, no transformer fast path and no autocast."""
    with contextlib.ExitStack() as undo:
        backend: Any
        for backend in (torch.backends.mkldnn, torch.backends.cudnn):
            undo.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        undo.callback(
            _allow_attention, _allow_attention({name: name == "math" for name in _ATTENTION})
        )
        mha = getattr(torch.backends, "mha", None)
        if mha:
            undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
        elif hasattr(torch.overrides, "TorchFunctionMode"):
            undo.enter_context(_transparent_mode())
        enter = torch.autocast.__enter__

        def enter_disabled(self: Any) -> Any:
            self._enabled = False
            return enter(self)

        undo.callback(setattr, torch.autocast, "__enter__", enter)
        torch.autocast.__enter__ = enter_disabled  # type: ignore[method-assign]
        yield


def _transparent_mode() -> Any:
    """Before the fast path had a switch, any active function mode turned it off."""

    class Transparent(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return func(*args, **(kwargs or {}))

    return Transparent() if hasattr(Transparent, "__enter__") else contextlib.nullcontext()


def _allow_attention(allowed: Mapping[str, bool]) -> dict[str, bool]:
    """Set the switches that this torch has, and return what they were."""
    before = {}
    for name, enabled in allowed.items():
        if can_pin(name):
            before[name] = getattr(torch.backends.cuda, f"{_ATTENTION[name]}_sdp_enabled")()
            getattr(torch.backends.cuda, f"enable_{_ATTENTION[name]}_sdp")(enabled)
    return before
