"""Whether two runs of one call differ by more than rounding, where neither is a reference.

A difference within the limit of a large step is rounding. Beyond that, the call is run once more
with the noise that a sound kernel may add, and its allowance is measured from that.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from torchrepro.shared.operators.formats import FORMATS
from torchrepro.shared.operators.traits import Kind
from torchrepro.shared.protocol import Fault, FaultKind
from torchrepro.worker.backend import flags
from torchrepro.worker.backend.isolation import isolated
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import allowance, findings, magnitudes, precision, verdict
from torchrepro.worker.judge.compare.allowance import Allowance
from torchrepro.worker.judge.compare.verdict import Comparison
from torchrepro.worker.judge.noise import rounding
from torchrepro.worker.tensors.trees import tensors_in, with_tensors

_ROUNDS = (Kind.BASIC, Kind.FUNCTION, Kind.PRODUCT, Kind.GENERAL)
_USUAL_TERMS = 1024.0
_INEXACT = 1 + 2.0**-40


def format_of(call: OpCall, results: list[torch.Tensor]) -> str:
    """The coarsest format in which an operator worked."""
    floats = [each for each in (*call.tensors, *results) if precision.is_float(each.dtype)]
    names = {precision.of_dtype(each.dtype) for each in floats}
    if "float32" in names and call.kind in (Kind.PRODUCT, Kind.GENERAL):
        device = floats[0].device.type
        if rounding.product_family(call) or "attention" in call.name:
            names.add(flags.matmul_format(device))
        family = "rnn" if "rnn" in call.name else "conv" if "conv" in call.name else None
        if family and device == "cuda" and flags.uses_tf32(family):
            names.add("tf32")
    return precision.coarsest(names, "float64")


def at_first_sight(
    new: torch.Tensor, old: torch.Tensor, coarsest: str, before: torch.Tensor | None = None
) -> FaultKind | None:
    """How `new` differs, unless rounding plainly explains it. An update began from `before`."""
    got, right, stored = _prepared(new, old)
    allowed = None
    if stored and got.shape == right.shape:
        start = None if before is None else _real(before).double()
        limit = FORMATS[precision.coarsest([coarsest, stored])].large_limit
        allowed = allowance.at_first_sight(right, start, limit, stored)
    return verdict.judge(_comparison(got, right, allowed)).fault


def by_measure(
    name: str, new: torch.Tensor, old: torch.Tensor, again: torch.Tensor, coarsest: str
) -> tuple[Fault, str] | None:
    """How `new` differs, and where, unless `again`, the old stack's with noise, differs as much."""
    if again.shape != old.shape:
        return None
    got, right, stored = _prepared(new, old)
    coarsest = precision.coarsest([coarsest, stored or coarsest])
    allowed = None
    if stored and got.shape == right.shape:
        allowed = allowance.measured(right, [_lane(again, right, coarsest)], stored, coarsest)
    elif got.shape == right.shape and not torch.equal(again, old.to(again)):
        return None
    comparison = _comparison(got, right, allowed)
    found = verdict.judge(comparison)
    # One lane measures roughly, and both runs have rounding errors of their own.
    if found.fault is None or (found.fault is FaultKind.OFF and not found.is_plainly_off):
        return None
    finding = findings.Finding(name, comparison, found, FORMATS[coarsest].limit)
    result = findings.result([finding], None, checked=True)
    return result.faults[0], result.errors[0].detail or ""


def with_noise(call: OpCall, strength: float) -> Any:
    """Run an operator in its own dtypes, as another sound kernel might."""
    is_aten = call.operator.function._schema.name.startswith("aten::")
    is_dense = all(e.layout is torch.strided and not e.is_nested for e in call.tensors)
    if call.kind not in _ROUNDS or not (is_aten and is_dense and call.floats):
        return call.run()
    device = call.floats[0].device.type
    if device == "meta":
        return call.run()
    is_cuda = device == "cuda"
    arithmetic = rounding.KernelPrecision(device=device, transforms_convolutions=is_cuda)
    noise = rounding.Rounding(arithmetic, strength)
    stored, multiplied = precision.of_dtype(call.floats[0].dtype), format_of(call, [])
    returned = None if call.written else call.run()
    with isolated():
        wide = call.mapped(_widened)
        terms = _terms(call, tensors_in(returned))
        inner = stored if rounding.product_family(call) else multiplied
        moved = noise.on_inputs(wide, inner, multiplied, terms)
        changes = {
            name: _narrowed(value, call.arguments[name])
            for name, value in moved.arguments.items()
            if value is not wide.arguments[name]
        }
    if call.written:
        returned = call.changed(changes).run()
    elif changes:
        with contextlib.suppress(RuntimeError):  # The noise took an argument out of its domain.
            returned = call.changed(changes).run()
    with isolated():
        for result in {id(each): each for each in (*call.written, *tensors_in(returned))}.values():
            if precision.is_float(result.dtype) and result.layout is torch.strided:
                # Another release may reach even an exact result by other steps, which round.
                lanes = [_widened(result) * _INEXACT for _ in range(2)]
                own = precision.of_dtype(result.dtype)
                with contextlib.suppress(RuntimeError):  # It is expanded, or of an unusual shape.
                    noise.on_result(wide, lanes, None, own, multiplied, terms)
                    with torch.inference_mode(result.is_inference()):
                        result.data.copy_(lanes[1])
    return returned


def _lane(again: torch.Tensor, right: torch.Tensor, coarsest: str) -> torch.Tensor:
    """A lane in a real dtype often rounds back to the very same value, which measures nothing."""
    lane = _real(again).double()
    sizes = magnitudes.finite_size(right) + magnitudes.typical(right)
    least = sizes * (FORMATS[coarsest].roundoff / 4)
    signs = torch.arange(right.numel(), device=right.device).view(right.shape) % 2 * 2 - 1
    return torch.where((lane - right).abs() < least, right + least * signs, lane)


def _terms(call: OpCall, results: list[torch.Tensor]) -> float:
    try:
        return call.terms(results)
    except (IndexError, KeyError):
        return _USUAL_TERMS


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(precision.widest(tensor.dtype))


def _narrowed(wide: Any, like: Any) -> Any:
    pairs = zip(tensors_in(wide), tensors_in(like))
    return with_tensors(wide, (each.to(original.dtype) for each, original in pairs))


def _prepared(
    new: torch.Tensor, old: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, str | None]:
    """Both as real tensors, and the coarser of their formats. That is None for whole numbers."""
    formats = [precision.of_dtype(e.dtype) for e in (new, old) if precision.is_float(e.dtype)]
    if not formats:
        return (new, old, None) if new.dtype == old.dtype else (new.long(), old.long(), None)
    got = _real(new) if precision.is_float(new.dtype) else new.double()
    return got, _real(old).double(), precision.coarsest(formats)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _comparison(got: torch.Tensor, right: torch.Tensor, allowed: Allowance | None) -> Comparison:
    return Comparison(got, right, allowed, magnitudes.rms(right) or 1.0)
