"""Applying a workaround to a case's calls as they run, without editing the case."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from torchrepro.shared.calls.workarounds import PARTS, WIDENINGS, Workaround
from torchrepro.shared.operators import named_axes
from torchrepro.shared.operators.table import traits_of
from torchrepro.shared.operators.traits import Family
from torchrepro.worker.backend import flags
from torchrepro.worker.cases import loading
from torchrepro.worker.cases.spec import SPEC_ATTRIBUTE, CaseFunction, Step
from torchrepro.worker.ops import descriptions, functions
from torchrepro.worker.ops.functions import short_name
from torchrepro.worker.tensors import plain
from torchrepro.worker.tensors.trees import map_tensors, tensors_in
from torchrepro.worker.watch import inner_functions, modes
from torchrepro.worker.watch.patches import Patches

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def wrap_case(path: str, name: str, module: str, workaround: str, marker: str) -> CaseFunction:
    """The case `name` of `path`, as a case of `module` whose step uses the workaround."""
    spec = loading.load(path)[name]
    changer = CallChanger(Workaround[workaround], Path(marker))

    @functools.wraps(spec.function)
    def case(make: Any, **arguments: Any) -> Step:
        step = spec.function(make, **arguments)
        return step if make.is_reference else changer.changing()(step)

    case.__module__ = module
    setattr(case, SPEC_ATTRIBUTE, dataclasses.replace(spec, function=case))
    return case


class _NamedCall:
    """A call whose arguments can be changed by their parameters' names."""

    def __init__(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
        self.name = short_name(function)
        self.given = descriptions.by_parameter(function, args, kwargs)
        self._function, self._positional = function, len(args)

    def run(self, changes: Mapping[str, Any] | None = None) -> Any:
        items = list({**self.given, **(changes or {})}.items())
        args = [value for _, value in items[: self._positional]]
        return self._function(*args, **dict(items[self._positional :]))

    def run_on(self, change: Callable[[torch.Tensor], torch.Tensor], but: str = "") -> Any:
        changed = {k: map_tensors(change, v) for k, v in self.given.items() if k != but}
        result = self.run(changed)
        for name in ("running_mean", "running_var"):  # The call updates these in place.
            if changed.get(name) is not self.given.get(name):
                self.given[name].data.copy_(changed[name])
        return result


class CallChanger:
    """Applies a workaround to each call that it fits, and creates `marker` if it ever does."""

    def __init__(self, workaround: Workaround, marker: Path) -> None:
        self._workaround = workaround
        self._mark = functools.cache(marker.touch)  # A file outlives a crash of the call.
        self._mode = modes.FunctionMode(self._call)

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            inner_functions.show(Patches(undo))
            modes.put_on([self._mode])
            undo.callback(modes.take_off)
            yield

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any], _: object) -> Any:
        if short_name(function) not in named_axes.FORMS or functions.is_overload(function):
            return function(*args, **kwargs)
        call, workaround = _NamedCall(function, args, kwargs), self._workaround
        tensors, axes = tensors_in(call.given), named_axes.axes_of(call.name, call.given)
        if not (tensors and axes):
            return call.run()
        if workaround in PARTS:
            return self._in_parts(call, axes, PARTS[workaround])
        if workaround in WIDENINGS:
            return self._widened(call, tensors, *WIDENINGS[workaround])
        if workaround is Workaround.CONTIGUOUS:
            return self._dense(call, {})
        is_image = axes.has_channels and tensors[0].dim() in _CHANNELS_LAST
        if workaround is Workaround.CHANNELS_LAST and is_image:
            return self._dense(call, _CHANNELS_LAST)
        if workaround is Workaround.CPU and tensors[0].is_cuda:
            self._mark()
            return map_tensors(lambda y: y.to(tensors[0].device), call.run_on(torch.Tensor.cpu))
        attends = traits_of(call.name).family is Family.ATTENTION
        if workaround is Workaround.MATH_ATTENTION and attends:
            self._mark()
            with flags.math_attention():
                return call.run()
        return call.run()

    def _dense(self, call: _NamedCall, formats: Mapping[int, torch.memory_format]) -> Any:
        def copy(tensor: Any) -> Any:
            if tensor is None or not plain.is_strided(tensor):
                return tensor
            layout = descriptions.layout(tensor)
            dense = layout.dense_strides(channels_last=tensor.dim() in formats)
            if layout.strides == dense and layout.is_aligned:
                return tensor
            self._mark()
            return tensor.clone(memory_format=formats.get(tensor.dim(), torch.contiguous_format))

        # A recurrent layer's weights are views of one buffer by design.
        result = call.run_on(copy, but="params")
        for output in tensors_in(result):
            if output.requires_grad:
                output.register_hook(copy)
        return result

    def _widened(
        self, call: _NamedCall, tensors: list[torch.Tensor], narrow: frozenset[str], wide: str
    ) -> Any:
        first, dtypes = tensors[0], [getattr(torch, each) for each in narrow]
        autocast = flags.autocast(first.device.type)
        if not (autocast in narrow if autocast else any(x.dtype in dtypes for x in tensors)):
            return call.run()
        self._mark()
        with torch.autocast(first.device.type, enabled=False):
            result = call.run_on(lambda x: x.to(getattr(torch, wide)) if x.dtype in dtypes else x)
        return map_tensors(lambda y: y.to(first.dtype) if y.is_floating_point() else y, result)

    def _in_parts(self, call: _NamedCall, named: named_axes.NamedAxes, parts: int) -> Any:
        batches = {
            name: (axis, tensor.size(axis))
            for name, value in call.given.items()
            for tensor in tensors_in(value)
            if (axis := named.batch_in(name, tensor.dim())) is not None
        }
        _, size = batches.get(next(iter(call.given)), (0, 0))
        if size <= parts // 2 or not named.batch_in_results:
            return call.run()
        self._mark()
        each = -(-size // parts)

        def part(name: str, start: int) -> Any:
            def narrow(tensor: torch.Tensor) -> torch.Tensor:
                view = tensor.narrow(batches[name][0], start, min(each, size - start))
                return view.contiguous() if name == "hx" else view  # cuDNN refuses any other.

            return map_tensors(narrow, call.given[name])

        results = [
            call.run({name: part(name, start) for name in batches if batches[name][1] == size})
            for start in range(0, size, each)
        ]
        if isinstance(results[0], torch.Tensor):
            return torch.cat(results, named.batch_in_results[0])
        return tuple(map(torch.cat, zip(*results), named.batch_in_results))
