"""One call of a model: its examples, and the results and gradients of the modules inside."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from torchrepro.shared.logs.meeting_log import Stage
from torchrepro.worker.backend import isolation
from torchrepro.worker.observers.following import names, sketches, store
from torchrepro.worker.observers.following.sketches import Batch
from torchrepro.worker.tensors.trees import named_tensors
from torchrepro.worker.watch import guard

_MOST_RESULTS = 3
"""Of one call of an inner module. Later ones are mostly caches."""


class ModelCall:
    def __init__(
        self, note: Callable[..., None], name: str, given: dict[str, Any], learns: bool
    ) -> None:
        """`note` writes a sketch, and `given` are the model's inputs by their names."""
        self._note = note
        self._counts: collections.Counter[str] = collections.Counter()
        self._met: weakref.WeakValueDictionary[object, torch.Tensor] = weakref.WeakValueDictionary()
        data = sorted(k for k, v in given.items() if v.dim() and v.numel() and not _is_mask(k))
        first = given.pop(max(data, key=lambda k: given[k].numel())) if data else torch.zeros(1)
        self._batch = Batch(len(first), first.shape[1] if first.dim() > 1 else 0)
        self._before = _generators()
        self._take(name, {"": first, **given}, learns=learns)

    def _take(self, name: str, given: dict[str, torch.Tensor], **about: Any) -> None:
        batch = self._batch
        for key, each in given.items() if batch.real is None else ():
            if _is_mask(key) and each.shape == (batch.size, batch.length) and self._batch is batch:
                self._batch = dataclasses.replace(batch, real=_real_positions(key, each))
        for item, each in given.items():
            self._point(Stage.DATA, name, item, each, **about)

    def goes_on(self, name: str, given: dict[str, torch.Tensor]) -> bool:
        """Whether this model is a later part of the call, as a head is that follows a backbone."""
        fits = (self._batch.rows_of(each) is not None for each in given.values())
        if name in self._counts or not any(fits):
            return False
        self._take(name, given)
        return True

    @property
    def generators(self) -> str:
        return "" if (now := _generators()) == self._before else now

    def enter(self, name: str, given: Iterable[Any], **about: Any) -> str:
        """Before a module runs. It gives the words that tell this call of it from the first."""
        self._counts[name] += 1
        again = f" of call {self._counts[name]}" if self._counts[name] > 1 else ""
        first = next((e for e in given if isinstance(e, torch.Tensor) and _is_float(e)), None)
        if first is not None:
            if self._is_new(first) and not about["is_output"]:
                own = {**about, "generators": self.generators}
                self._point(Stage.INPUT, name, f"input{again}", first, **own)
            self._hook(first, Stage.DOWNSTREAM, name, f"input{again}", about)
        return again

    def _is_new(self, tensor: torch.Tensor) -> bool:
        mark = (id(tensor), 0 if tensor.is_inference() else tensor._version)
        is_new, self._met[mark] = self._met.get(mark) is not tensor, tensor
        return is_new

    def leave(self, name: str, again: str, result: Any, **about: Any) -> None:
        found = [(k, v) for k, v in tensors_of(result, "result") if _is_float(v)]
        for item, each in found if about["is_output"] else found[:_MOST_RESULTS]:
            item = item.replace("[0]", "") + again  # A later release may drop the tuple.
            own = {"generators": self.generators, "learns": each.requires_grad}
            self._point(Stage.RESULT, name, item, each, **own, **about)
            self._hook(each, Stage.UPSTREAM, name, item, about)
            self._is_new(each)

    def _hook(self, tensor: torch.Tensor, stage: Stage, name: str, item: str, about: Any) -> None:
        def meet(gradient: torch.Tensor | None) -> None:
            with isolation.isolated():
                self._point(stage, name, item, gradient, **about)

        def hook(gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                guard.attempt("backward", meet, gradient)

        hook.__torch_unserializable__ = True  # type: ignore[attr-defined]
        if tensor.grad_fn is not None and tensor.dim():
            tensor.register_hook(hook)

    def _point(self, stage: Stage, name: str, item: str, given: Any, **about: Any) -> None:
        if (tensor := sketches.whole(given)) is None or not tensor.numel():
            return
        batch, note = self._batch, functools.partial(self._note, name=name, item=item, **about)
        if (rows := batch.rows_of(tensor)) is None:
            note(stage, tensor)
            return
        has_positions = rows.dim() > 1 + (stage is not Stage.DATA) and rows.shape[1] == batch.length
        if batch.real is None or not has_positions:
            note(stage, rows, rows=batch.size)
            return
        note(stage, batch.kept(rows), rows=batch.size, shape=(-1, *rows.shape[2:]))
        if stage is Stage.RESULT and not batch.real.all():
            note(Stage.PADDING, batch.kept(rows, padding=True), rows=batch.size)


def inputs_of(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, torch.Tensor]:
    keys: list[str] = []
    with contextlib.suppress(TypeError, ValueError):
        own = inspect.signature(names.unwrapped(module).forward).parameters.values()
        keys = [each.name for each in own if each.kind is each.POSITIONAL_OR_KEYWORD]
    keys += [f"argument {number + 1}" for number in range(len(keys), len(args))]
    pairs = (*zip(keys, args), *kwargs.items())
    found = ((k, sketches.whole(v)) for key, value in pairs for k, v in tensors_of(value, key))
    return {key: each for key, each in found if each is not None}


def tensors_of(value: Any, name: str) -> list[tuple[str, torch.Tensor]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, dict):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return list(named_tensors(name, value, "{}[{}]".format, 4))


def _is_mask(name: str) -> bool:
    return "mask" in name.lower()


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _real_positions(name: str, mask: torch.Tensor) -> torch.Tensor | None:
    """If it is a mask of padding: in each row one run of ones, and at most one of zeros."""
    if mask.dim() != 2 or not ((mask == 0) | (mask == 1)).all():
        return None
    mask = mask.bool()
    changes = (mask[:, 1:] != mask[:, :-1]).sum(1)
    if changes.max() > 1:
        return None
    full = mask[changes == 0]  # The longest example has no padding.
    return mask if (full.any() if len(full) else "padding" not in name) else ~mask


def _generators() -> str:
    is_on_a_gpu = torch.cuda.is_initialized()
    device = (
        torch.device("cuda", torch.cuda.current_device()) if is_on_a_gpu else torch.device("cpu")
    )
    states = (store.Contents(each.get_state()).digest for each in isolation.generators(device))
    return "".join(states)
