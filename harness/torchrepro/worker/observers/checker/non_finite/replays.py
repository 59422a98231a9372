"""A model's forward pass, kept so that it can be replayed if it made a NaN that nobody saw."""

from __future__ import annotations

import contextlib
import copy
import io
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge.references import placing
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.watch import Watch


class Forward:
    def __init__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._given = (module, args, kwargs)
        self._device = placing.device_among(tensors_in((args, kwargs)))
        self._autocast = flags.autocast(self._device.type)
        self._generators = [(each, each.get_state()) for each in isolation.generators(self._device)]

    def again(self, watch: Watch, *, backward: bool) -> list[torch.Tensor]:
        """Its results, or with `backward` its gradients. Nothing, if it cannot run unnoticed."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return []  # A collective would wait for other ranks.
        if any(map(_is_compiled, self._given[0].modules())):
            return []  # Its copy would be compiled anew.
        try:
            return self._run(watch, backward)
        except Exception:
            return []

    def _run(self, watch: Watch, backward: bool) -> list[torch.Tensor]:
        module, args, kwargs = self._copied()
        dtype = getattr(torch, self._autocast or "bfloat16")
        with contextlib.ExitStack() as undo:
            undo.enter_context(isolation.same_generators(self._device))
            undo.enter_context(_same_python_generators())
            for generator, state in self._generators:
                generator.set_state(state)
            undo.enter_context(contextlib.redirect_stdout(io.StringIO()))
            undo.enter_context(contextlib.redirect_stderr(io.StringIO()))
            undo.enter_context(torch.set_grad_enabled(backward))
            undo.enter_context(watch.replaying(module))
            with torch.autocast(
                self._device.type, dtype, bool(self._autocast), cache_enabled=False
            ):
                results = tensors_in(module(*args, **kwargs))
            if not backward:
                return results
            ends = [each for each in results if each.requires_grad]
            leaves = [each for each in module.parameters() if each.requires_grad]
            upstream = list(map(torch.ones_like, ends))
            return tensors_in(torch.autograd.grad(ends, leaves, upstream, allow_unused=True))

    def _copied(self) -> Any:
        """The copy has buffers and counters of its own, and shares the memory of the weights."""
        module, *given = self._given
        shared: dict[int, Any] = {id(e): e.detach().clone() for e in tensors_in(given)}
        for each in module.parameters():
            shared[id(each)] = nn.Parameter(each.detach(), each.requires_grad)
        return copy.deepcopy(self._given, shared)


def _is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or bool(vars(module).get("_compiled_call_impl"))


@contextlib.contextmanager
def _same_python_generators() -> Iterator[None]:
    """Models draw from these to skip layers."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            undo.callback(numpy.set_state, numpy.get_state())
        yield
