"""What a cell can leave changed in torch, besides the backend flags."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torchrepro.worker.backend import flags

_GETTERS = (
    "get_default_dtype",
    "_C._get_default_device",
    "get_num_interop_threads",
    "is_grad_enabled",
    "is_inference_mode_enabled",
    "is_anomaly_enabled",
    "is_anomaly_check_nan_enabled",
    "is_autocast_cache_enabled",
    "_C._len_torch_dispatch_stack",
    "_C._len_torch_function_stack",
    "_C._dispatch_tls_local_include_set",
    "_C._dispatch_tls_local_exclude_set",
    "_C._functorch.maybe_current_level",
    "autograd._profiler_enabled",
    "_dynamo.config.get_config_copy",
    "_functorch.config.get_config_copy",
    "_inductor.config.get_config_copy",
)
_VALUES = (
    "autograd.forward_ad._current_level",
    "_dynamo.eval_frame._stance",
    "_dynamo.convert_frame.FRAME_COUNTER",
    "_dynamo.utils.counters",
)
# Their functions can be replaced, and they and their classes hold switches in plain attributes.
_NAMESPACES = (
    *("__future__", "amp", "autograd", "distributions", "fft", "linalg", "nn", "nn.functional"),
    *("nn.init", "nn.utils", "optim", "optim.lr_scheduler", "special", "utils.data"),
)
_BOOKKEEPING = ("__warningregistry__", "__slotnames__", "__annotations__", "_GLOBAL_DEVICE_CONTEXT")
_HOLD_GLOBAL_HOOKS = ("torch.nn.modules.module", "torch.optim.optimizer")


def snapshot() -> dict[str, object]:
    """Each part by name. A part that this torch lacks reads the same every time."""
    readers: dict[str, Callable[[], object]] = {
        **{f"torch.{path}": functools.partial(_called, path) for path in _GETTERS},
        **{f"torch.{path}": functools.partial(_shown, path) for path in _VALUES},
        "autocast": _autocast,
        "flush-denormal": lambda: sys.float_info.min / 2 == 0,
        "saved-tensor hooks": _has_saved_tensor_hooks,
        "global hooks": _global_hooks,
        "torch.library": _registrations,
    }
    found: dict[str, object] = {name: flags.reading(read) for name, read in readers.items()}
    for owner_name, owner in _patchable().items():
        for name, value in list(vars(owner).items()):
            if not isinstance(value, ModuleType) and name not in _BOOKKEEPING:
                found[f"{owner_name}.{name} itself"] = id(_as_defined(name, value))
    return {**found, **flags.snapshot()}


@functools.cache
def _patchable() -> dict[str, object]:
    owners: dict[str, object] = {"torch": torch, "torch.Tensor": torch.Tensor}
    for path in _NAMESPACES:
        owners[f"torch.{path}"] = module = _at(path)
        for name, value in vars(module).items():
            if isinstance(value, type) and value.__module__.startswith("torch."):
                owners[f"torch.{path}.{name}"] = value
    return owners


def _as_defined(name: str, value: Any) -> object:
    """torch wraps an optimizer's `step` for its profiler when the first one of a class is made."""
    return value.__wrapped__ if name == "step" and getattr(value, "hooked", False) else value


def _at(path: str) -> Any:
    """It reads dictionaries, since asking torch for an attribute can import a package."""
    return functools.reduce(lambda owner, name: vars(owner)[name], path.split("."), torch)


def _called(path: str) -> object:
    owner, _, name = path.rpartition(".")
    return getattr(_at(owner) if owner else torch, name)()


def _shown(path: str) -> object:
    value = _at(path)
    return {key: each for key, each in value.items() if each} if isinstance(value, dict) else value


def _autocast() -> object:
    nesting = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return nesting, flags.autocast("cpu"), flags.autocast("cuda")


def _has_saved_tensor_hooks() -> bool:
    """torch refuses to turn them off while any are set."""
    with contextlib.suppress(RuntimeError), torch.autograd.graph.disable_saved_tensors_hooks(""):
        return False
    return True


def _global_hooks() -> object:
    return [
        list(hooks)
        for module in _HOLD_GLOBAL_HOOKS
        for name, hooks in vars(sys.modules[module]).items()
        if name.startswith("_global_") and isinstance(hooks, dict)
    ]


def _registrations() -> object:
    """Importing a package such as torchvision adds Meta kernels, which compute no values."""
    library = vars(torch.library)
    names = (*library["_impls"], *library.get("_defs", ()))
    return hash(frozenset(name for name in names if not name.endswith("/Meta")))
