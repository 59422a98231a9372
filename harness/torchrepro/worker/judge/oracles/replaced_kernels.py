"""Alternatives to a kernel replaced through `torch.library`, which cannot vouch for itself."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchrepro.shared.operators.rows.judging import PYTHON_KERNELS
from torchrepro.worker.judge.calls.op_call import OpCall, describe
from torchrepro.worker.judge.oracles import cross_checks
from torchrepro.worker.tensors.trees import map_tensors, tensors_in, with_tensors

Way = Callable[[OpCall], Any]

_C: Any = torch._C
_GENERIC = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_TORCH_S_OWN = {f"aten/{name}/CUDA" for name in PYTHON_KERNELS if hasattr(torch, "_native")}
_EQUAL = 1e-9
_harmless: set[str] = set()


def is_replaced(call: OpCall) -> bool:
    return _is_replaced(call.operator.function, call.device.type)


def any_is_replaced() -> bool:
    return not torch.library._impls.issubset(_harmless) and _reread_registrations()


def _reread_registrations() -> bool:
    """Whether any of them replaces a kernel. The others are remembered, as there are thousands."""
    new = torch.library._impls - _harmless
    keys = ("CPU", "CUDA", *_GENERIC)
    replacing = {
        e for e in new if e.startswith("aten/") and e.rpartition("/")[2] in keys
    } - _TORCH_S_OWN
    _harmless.update(new - replacing)
    return bool(replacing)


def doubt(call: OpCall) -> str:
    return f"the kernel of {call.name} was replaced, and nothing else computes it"


def alternative_kernel(call: OpCall) -> Way | None:
    """For a call on wide tensors. A way that agrees with the kernel may only have called it."""
    own, agreeing = _tried(OpCall.run, call), None
    for way in _ways(call):
        theirs = _tried(way, call)
        if theirs is None:
            continue
        if own is None or way is _on_the_cpu or not _agree(own, theirs):
            return way
        agreeing = agreeing or way
    return agreeing


def _is_replaced(function: Any, device: str) -> bool:
    return not torch.library._impls.isdisjoint(_registrations(function, device))


@functools.cache
def _registrations(function: Any, device: str) -> frozenset[str]:
    """As `torch.library` notes them."""
    name = describe(function).overload_name.replace("::", "/")
    names = {
        f"{name}{end}/{key}" for key in (device.upper(), *_GENERIC) for end in ("", ".default")
    }
    return frozenset(names - _TORCH_S_OWN) if name.startswith("aten/") else frozenset()


def _ways(call: OpCall) -> Iterator[Way]:
    function, device = call.operator.function, call.device.type
    if device == "cuda" and not _is_replaced(function, "cpu"):
        yield _on_the_cpu
    if call.operator.has_kernel(_GENERIC[0]):
        yield _by_the_generic_kernel
    for sibling in _siblings(function):
        if not _is_replaced(sibling, device):
            yield functools.partial(_by_a_sibling, sibling)
    yield cross_checks.decomposed


def _tried(way: Way, call: OpCall) -> list[torch.Tensor] | None:
    copy = call.mapped(torch.clone) if call.written else call
    with contextlib.suppress(Exception):  # This way is not open for this operator.
        returned = way(copy)
        return [*copy.written, *tensors_in(returned)]
    return None


def _agree(one: list[torch.Tensor], other: list[torch.Tensor]) -> bool:
    return all(
        a.shape != b.shape or torch.allclose(a, b.to(a), _EQUAL, 0.0, equal_nan=True)
        for a, b in zip(one, other)
    )


def _on_the_cpu(call: OpCall) -> Any:
    home, there = call.tensors[0].device, call.mapped(torch.Tensor.cpu)
    returned = there.run()
    for target, value in zip(call.written, there.written):
        target.copy_(value)
    own = {id(value): target for target, value in zip(call.written, there.written)}
    return map_tensors(lambda each: own[id(each)] if id(each) in own else each.to(home), returned)


def _by_the_generic_kernel(call: OpCall) -> Any:
    key = getattr(_C.DispatchKey, _GENERIC[0])
    return call.run(functools.partial(call.operator.function._op_dk, key))


def _inputs(function: Any) -> list[tuple[str, str]]:
    outs = describe(function).outs
    return [(e.name, str(e.type)) for e in function._schema.arguments if e.name not in outs]


@functools.cache
def _siblings(function: Any) -> list[Any]:
    """The functional, in-place and `out=` forms of one operator have a kernel each."""
    name = function._schema.name.rpartition("::")[2].rstrip("_")
    packets = [getattr(torch.ops.aten, each, None) for each in (name, f"{name}_")]
    found = [
        getattr(packet, each) for packet in filter(None, packets) for each in packet.overloads()
    ]
    return [each for each in found if each is not function and _inputs(each) == _inputs(function)]


def _by_a_sibling(sibling: Any, call: OpCall) -> Any:
    inputs = [name for name, _ in _inputs(sibling)]
    given = {name: value for name, value in call.arguments.items() if name in inputs}
    operator, like = describe(sibling), None
    for name in operator.written:
        if name in inputs:
            given[name] = map_tensors(torch.clone, given[name])
        else:  # The replaced kernel still shows what each `out` should look like.
            like = like or iter(tensors_in(call.mapped(torch.clone).run()))
            given[name] = torch.zeros_like(next(like))
    other = OpCall(operator, given, call.positional)
    returned = other.run()
    if returned is None:
        returned = other.written
    if not call.written:
        return returned
    for target, value in zip(call.written, tensors_in(returned)):
        target.resize_(value.shape).copy_(value)
    return with_tensors(returned, call.written) if call.operator.function._schema.returns else None
