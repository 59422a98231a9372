"""Samples from torch's OpInfo and ModuleInfo, and from the calls that a case makes."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import itertools
import math
import random
import sys
import types
import unittest
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Callable

import torch

from torchrepro.shared.calls import call_changes
from torchrepro.shared.calls.description import Call, Values
from torchrepro.shared.messages.fuzzing import RecordTask
from torchrepro.shared.operators.names import public
from torchrepro.shared.operators.table import traits_of
from torchrepro.worker.backend import isolation
from torchrepro.worker.cases import loading
from torchrepro.worker.cases.loaded_case import LoadedCase
from torchrepro.worker.fuzz import samples
from torchrepro.worker.fuzz.samples import Sample
from torchrepro.worker.judge import refusals
from torchrepro.worker.judge.kernels.kernel_call import KernelCall
from torchrepro.worker.ops import descriptions
from torchrepro.worker.ops.kernels import judging as kernel_judging
from torchrepro.worker.ops.kernels import sources

_DTYPES = (
    *("float32", "float64", "float16", "bfloat16", "complex64", "complex128"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
)
_MOST_READ, _MOST_KEPT, _MOST_OF_A_MODULE = 200, 24, 6
_MOST_ELEMENTS, _MOST_ITEMS = 20_000, 600
_LEFT_OUT = ("masked", "signal", "sparse")
"""Packages of Python formulas over operators that are fuzzed themselves, or for other tensors."""

Found = Callable[[Any, Sequence[Any], dict[str, Any]], None]


def from_torch(folder: str, wanted: Sequence[str]) -> list[str]:
    """Returns the names of all operators. The process is of no other use afterwards."""
    operators, modules = databases()
    operators = [each for each in operators if each.dtypes and _is_fuzzed(each.name)]
    for info in operators:
        if not wanted or any(samples.fits(each, public(info.name)) for each in wanted):
            samples.add(folder, _with_ranges(_of_operator(info)))
    for info in () if wanted else modules:
        samples.add(folder, _with_ranges(_of_module(info)))
    return sorted({public(each.name) for each in operators})


def from_case(task: RecordTask) -> None:
    """Each call is written down before it runs, since it may be the one that crashes."""
    spec = _load(task.path)[task.case]
    arguments, options = next(iter(spec.variants.values()))
    subject = LoadedCase(spec.function, arguments, options, task.mode, 0, None)
    step = subject.set_up(subject.make())

    def found(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        with contextlib.suppress(descriptions.NotRecordable):
            if call := _described(function, args, kwargs):
                samples.add(task.folder, [Sample(call)])

    def found_kernel(kernel: KernelCall, own: Any, intact: Any, reference: Any) -> None:
        with contextlib.suppress(descriptions.NotRecordable), isolation.isolated():
            samples.add(task.folder, [Sample(sources.describe(kernel, own, intact, reference))])

    with _recording(found), kernel_judging.recording(found_kernel):
        step()


_load = functools.cache(loading.load)


def databases() -> tuple[list[Any], list[Any]]:
    if importlib.util.find_spec("expecttest") is None:  # Only its base class is used on import.
        stand_in = sys.modules["expecttest"] = types.ModuleType("expecttest")
        vars(stand_in).update(TestCase=unittest.TestCase, ACCEPT=False)
    operators = importlib.import_module("torch.testing._internal.common_methods_invocations")
    modules = importlib.import_module("torch.testing._internal.common_modules")
    return operators.op_db, modules.module_db


def _of_operator(info: Any) -> list[Sample]:
    takes = {
        device: tuple(e for e in _DTYPES if getattr(torch, e) in info.supported_dtypes(device))
        for device in ("cpu", "cuda")
    }
    dtypes = list(takes["cpu"][:1])
    if samples.needs_own_values(info.name) and "complex64" in takes["cpu"][1:]:
        dtypes.append("complex64")
    in_place = getattr(info.inplace_variant, "__name__", "")
    in_place = f"torch.Tensor.{in_place}" if hasattr(torch.Tensor, in_place) else None
    found = []
    for dtype in dtypes:
        learns = bool(info.supports_autograd) and dtype in ("float32", "complex64")
        inputs = _some(lambda: info.sample_inputs("cpu", getattr(torch, dtype), learns), _MOST_KEPT)  # noqa: B023
        for each in inputs:
            run = functools.partial(info.op, each.input, *each.args, **each.kwargs)
            for call in _calls_of(run):
                is_own = public(call.operator) == public(info.name)
                own = Sample(call, takes, bool(info.supports_out), in_place)
                found.append(own if is_own else Sample(call))
    return found


def _of_module(info: Any) -> list[Sample]:
    """A module's samples are the calls that its forward pass makes."""

    def forward(each: Any) -> None:
        made, given = each.constructor_input, each.forward_input
        info.module_cls(*made.args, **made.kwargs)(*given.args, **given.kwargs)

    how = {"device": "cpu", "dtype": torch.float32, "requires_grad": True, "training": True}
    inputs = _some(lambda: info.module_inputs_func(info, **how), _MOST_OF_A_MODULE)
    calls = [call for each in inputs for call in _calls_of(functools.partial(forward, each))]
    # The rest are small steps of Python code, such as the drawing of weights.
    return [Sample(each) for each in calls if each.operator.startswith("torch.nn.functional.")]


def _some(produce: Callable[[], Any], most: int) -> list[Any]:
    torch.manual_seed(0)
    random.seed(0)
    found: list[Any] = []
    with contextlib.suppress(Exception):  # Some need a GPU, or a package that the stack lacks.
        found.extend(itertools.islice(produce(), _MOST_READ))
    return found if len(found) <= most else random.Random(0).sample(found, most)


def _calls_of(run: Callable[[], object]) -> list[Call]:
    calls: list[Call] = []

    def found(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        call = _described(function, args, kwargs)
        if call and all(each.count <= _MOST_ELEMENTS for each in call.tensors.values()):
            calls.append(call_changes.all_dense(call))

    try:
        with _recording(found):
            run()
    except Exception:
        return []
    return calls


def _recording(found: Found) -> Any:
    class Recording(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = getattr(func, "__name__", "")
            if _is_operator(func, name) and _is_fuzzed(name):
                found(func, args, kwargs or {})
            return func(*args, **(kwargs or {}))

    return Recording()


def _is_fuzzed(operator: str) -> bool:
    """Not if its results are undefined, or if it trusts its caller to pass valid arguments."""
    traits, name = traits_of(f"torch.{public(operator)}"), public(operator)
    is_open = traits.reads_layout or traits.has_open_order or not traits.has_values
    is_private = traits.is_private or (name.startswith("_") and not name.startswith("__"))
    return traits.is_fuzzed and not (is_open or is_private or name.split(".")[0] in _LEFT_OUT)


def _is_operator(function: Any, name: str) -> bool:
    """As against a question about a tensor, a view of it, or a call of autograd."""
    if (
        getattr(torch.nn.functional, name, None) is function
        or name == torch.Tensor.__getitem__.__name__
    ):
        return True
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    return any(refusals.computes(getattr(packet, each)) for each in overloads[:1])


def _described(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    call = descriptions.describe(function, args, kwargs)
    tensors = descriptions.tensors_of(function, args, kwargs)
    is_rigid = samples.needs_own_values(call.operator)
    for name, tensor in tensors.items():
        values = _values(tensor.detach().resolve_conj().resolve_neg(), is_rigid)
        call = call.with_tensor(name, replace(call.tensors[name], values=values, storage=None))
    lacks = is_rigid and any(
        e.count and not (e.values and e.values.items) for e in call.tensors.values()
    )
    return call if tensors and not lacks and _is_fuzzed(call.operator) else None


def _values(tensor: torch.Tensor, is_rigid: bool) -> Values | None:
    """Indices, masks and matrices with a structure are kept. Any others give their range."""
    if not tensor.numel():
        return None
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
    if flat.is_floating_point() and not is_rigid and bool(flat.isfinite().all()):
        return Values(float(flat.min()), float(flat.max()))
    if flat.numel() > _MOST_ITEMS:
        finite = flat.double().nan_to_num(0, 0, 0)
        return Values(float(finite.min()), float(finite.max()))
    items = flat.tolist()
    return Values(items=tuple(float(f"{e:.7g}") if isinstance(e, float) else e for e in items))


def _with_ranges(found: list[Sample]) -> Iterator[Sample]:
    """A tensor of a few elements shows little of its domain, so all samples' ranges are joined."""
    ranges: dict[tuple[str, str], list[float]] = {}
    for call in (each.call for each in found):
        for name, layout in call.tensors.items():
            if layout.values and not layout.values.items:
                ends = [layout.values.low, layout.values.high]
                ranges.setdefault((call.operator, name), []).extend(ends)
    for sample in found:
        call = sample.call
        for name, layout in call.tensors.items():
            ends = ranges.get((call.operator, name), [])
            if ends and layout.is_float and not (layout.values and layout.values.items):
                call = call.with_tensor(name, replace(layout, values=_inside(min(ends), max(ends))))
        yield replace(sample, call=call)


def _inside(low: float, high: float) -> Values:
    """Round ends within the range, which read better in a case."""
    rounded = math.ceil(low * 100) / 100, math.floor(high * 100) / 100
    return Values(*rounded) if rounded[0] < rounded[1] else Values(low, high)
