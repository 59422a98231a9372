"""Running one operator in float64 as it would run in its own dtype, and that dtype's results."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchrepro.shared.operators.formats import COMPLEX
from torchrepro.shared.operators.traits import Family, Kind
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.tensors.trees import map_tensors, tensors_in

_MOST_UNFOLDED = 1 << 25
_COMPLEX = {parts: name for name, parts in COMPLEX.items() if parts != "bfloat16"}


def wide_options(call: OpCall, device: torch.device) -> OpCall:
    """`call` with its dtypes, devices, constants and defaults made fit for float64 tensors."""
    changes: dict[str, Any] = {}
    floats = call.floats
    for name, value in call.arguments.items():
        if isinstance(value, torch.dtype):
            changes[name] = precision.widest(value)
        elif isinstance(value, torch.device):
            changes[name] = device
        elif name in ("half_to_float", "pin_memory", "non_blocking") and value:
            changes[name] = False
        elif call.kind is Kind.MOVE and floats and _is_constant(name, value):
            # A constant that is stored or compared is first rounded to the tensor's dtype.
            changes[name] = rounded_number(value, floats[0].dtype)
    if floats and call.traits.dtype_defaults:
        defaults = _defaults(call, floats[0])
        changes.update({k: v for k, v in defaults.items() if call.arguments.get(k) is None})
    return call.changed(changes) if changes else call


def has_narrow_threshold(call: OpCall) -> bool:
    """Some kernels round a threshold to the 16 bits of their input, and others do not."""
    names = ("threshold", "lambd", "min_val", "max_val")
    return (
        any(name in call.arguments for name in names)
        and call.kind is Kind.MOVE
        and call.tensors[0].element_size() == 2
    )


def rounded_number(value: float, dtype: torch.dtype) -> float:
    if dtype.is_complex:
        return value
    return float(torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).double())


def _is_constant(name: str, value: object) -> bool:
    if type(value) is int:
        return name in ("value", "other")
    return type(value) is float and not name.startswith("scale")


def _defaults(call: OpCall, first: torch.Tensor) -> dict[str, Any]:
    """Arguments that a kernel fills in from its input's dtype when they are left out."""
    names, info = call.traits.dtype_defaults, torch.finfo(first.dtype)
    least = info.eps * max(first.shape[-2:], default=1)
    known = {
        "posinf": info.max,
        "neginf": info.min,
        "eps": min(info.eps, torch.finfo(torch.float32).eps),
        "rcond": least,
        "rtol": torch.tensor(least, dtype=torch.float64, device="cpu"),
    }
    return {} if call.arguments.get("atol") is not None else {name: known[name] for name in names}


def run(call: OpCall, spare: torch.device) -> Any:
    """Run a call on wide tensors. `spare` is the device for an operator that only it has."""
    if call.traits.family is Family.CONVOLUTION:
        return _convolve_in_parts(call)
    kernel = OpCall.run if call.floats else _of_whole_numbers
    try:
        return kernel(call)
    except NotImplementedError:
        home = call.device
        if spare.type == home.type or call.written:
            raise
        return map_tensors(lambda each: each.to(home), kernel(call.mapped(lambda x: x.to(spare))))


def _of_whole_numbers(call: OpCall) -> Any:
    """They may give results of the default dtype, which all of a program's threads share."""
    returned = call.run()
    narrow = [e.dtype for e in tensors_in(returned) if e.dtype != precision.widest(e.dtype)]
    if not narrow:
        return returned
    if "dtype" in call.operator.parameters:
        return call.changed({"dtype": precision.widest(narrow[0])}).run()
    if not call.tensors:  # Its arguments are Python's numbers, which torch has unwrapped again.
        return call.changed({name: _as_wide(e) for name, e in [*call.arguments.items()][:1]}).run()
    return call.mapped(torch.Tensor.double).run()


def _as_wide(number: complex) -> torch.Tensor:
    wide = torch.complex128 if isinstance(number, complex) else torch.float64
    return torch.tensor(number, dtype=wide, device="cpu")


def _convolve_in_parts(call: OpCall) -> Any:
    """The CPU's kernel unfolds the whole batch at once, and is far quicker on a part of it."""
    x, weight = call.arguments["input"], call.arguments["weight"]
    unfolded = x.numel() * weight.shape[2:].numel()
    if x.is_cuda or unfolded <= _MOST_UNFOLDED:
        return call.run()
    size = max(len(x) * _MOST_UNFOLDED // unfolded, 1)
    batched = [name for name in ("input", "grad_output") if name in call.arguments]
    parts = [
        call.changed({name: call.arguments[name][start : start + size] for name in batched}).run()
        for start in range(0, len(x), size)
    ]
    if not call.traits.is_backward:
        return torch.cat(parts)
    inputs, *summed = zip(*parts)
    return (
        None if inputs[0] is None else torch.cat(inputs),
        *(None if each[0] is None else sum(each) for each in summed),
    )


def result_dtypes(call: OpCall, results: list[torch.Tensor]) -> list[torch.dtype]:
    """The dtype that each of the wide `results` would have had."""
    if not any(precision.is_float(each.dtype) for each in results):
        return [each.dtype for each in results]
    bases = [_base_dtype(call, place) for place in range(len(results))]
    return [like(base, each.dtype) for base, each in zip(bases, results)]


def _base_dtype(call: OpCall, place: int) -> torch.dtype:
    given = call.arguments
    for name in ("dtype", "out_dtype", "input_dtype"):
        if isinstance(given.get(name), torch.dtype):
            return given[name]  # type: ignore[no-any-return]
    if given.get("half_to_float"):
        return torch.float32
    floats = call.floats
    if call.operator.is_foreach:
        lists = [tensors_in(each) for each in given.values() if isinstance(each, (list, tuple))]
        floats = [e[place] for e in lists if e and precision.is_float(e[place].dtype)]
    if not floats:
        return torch.get_default_dtype()
    if place == 0 and call.traits.has_input_dtype:
        return floats[0].dtype
    deciding = [each for each in floats if each.dim()] or floats
    dtypes = dict.fromkeys(each.dtype for each in deciding)
    return functools.reduce(torch.promote_types, dtypes)


def like(base: torch.dtype, wide: torch.dtype) -> torch.dtype:
    """`base`'s format, as real or as complex as `wide` is."""
    if not precision.is_float(wide) or not precision.is_float(base):
        return wide
    if base.is_complex == wide.is_complex:
        return base
    name = precision.of_dtype(base)
    found: torch.dtype = getattr(
        torch, _COMPLEX.get(name, "complex64") if wide.is_complex else name
    )
    return found
