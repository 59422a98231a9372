"""The names of modules and parameters in their model, whatever has been wrapped round them."""

from __future__ import annotations

import functools
import gc
import inspect
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_WRAPPED = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


class Names:
    """A second model's names start with `#2`, in the order in which the program first runs them."""

    def __init__(self) -> None:
        self._models: list[weakref.ref[nn.Module]] = []
        self._modules: dict[int, str] = {}
        self._loose: dict[int, tuple[str, torch.Tensor]] = {}

    def of(self, module: nn.Module) -> str | None:
        return self._modules.get(id(unwrapped(module)))

    def learn(self, module: nn.Module) -> None:
        """The program may call only a part of its model, so the whole is looked for."""
        own = self._latest = unwrapped(module)  # The program may let go of it before `backward()`.
        if id(own) in self._modules or next(own.parameters(), None) is None:
            return
        owners = (each for each in _all_modules() if any(e is own for e in each.modules()))
        model = max(owners, key=lambda each: len(list(each.modules())), default=own)
        self._models.append(weakref.ref(unwrapped(model)))
        for name, each in _walk(model, _prefix(len(self._models))):
            if id(each) not in self._modules:
                self._modules[id(each)] = name
                weakref.finalize(each, self._modules.pop, id(each), None).atexit = False

    def learn_parameters(self, parameters: list[torch.Tensor]) -> None:
        """Those of a model that runs only inside a graph, and those of none."""
        unknown = {id(each) for each in parameters} - {id(each) for _, each in self.parameters()}
        for module in _all_modules() if unknown else ():
            if own := unknown & {id(each) for each in module._parameters.values()}:
                self.learn(module)
                unknown -= own
        for each in parameters:
            if id(each) in unknown:
                self._loose[id(each)] = f"parameter {len(self._loose)}", each

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        for number, model in enumerate(self._models, 1):
            if (alive := model()) is not None:
                yield from _walk(alive, _prefix(number))

    def parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """A tied one comes under each of its names."""
        for name, module in self.modules():
            own = module._parameters.items()
            yield from ((joined(name, key), each) for key, each in own if each is not None)
        yield from self._loose.values()

    def buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Those that a checkpoint would hold, but for counters."""
        for name, module in self.modules():
            for key, each in module._buffers.items():
                is_kept = key not in getattr(module, "_non_persistent_buffers_set", ())
                if each is not None and each.is_floating_point() and is_kept:
                    yield joined(name, key), each


def joined(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer else inner


def unwrapped(module: Any) -> nn.Module:
    kind: Any = type(module)
    inner = _inner_name(kind)
    return unwrapped(module._modules[inner]) if inner else module


def source(module: nn.Module) -> str:
    """A library may have replaced the method of this one module."""
    code = getattr(inspect.unwrap(getattr(module, "forward", print)), "__code__", None)
    where = f", {os.path.basename(code.co_filename)}:{code.co_firstlineno}" if code else ""
    return type(module).__name__ + where


@functools.cache
def _inner_name(kind: type) -> str | None:
    return next((_WRAPPED[e.__name__] for e in kind.__mro__ if e.__name__ in _WRAPPED), None)


def _prefix(number: int) -> str:
    return f"#{number}" if number > 1 else ""


def _walk(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    module = unwrapped(module)
    yield name, module
    for key, child in module._modules.items():
        if child is not None:
            yield from _walk(child, joined(name, key))


def _all_modules() -> list[nn.Module]:
    """`isinstance` would run the code of lazy objects."""
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    return [each for each in modules if "_modules" in vars(each)]
