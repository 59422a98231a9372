"""The transforms of `torch.func` as loops and as ordinary autograd."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

Function = Callable[..., Any]

_MOST_ROWS, _SOME_ROWS = 16, 4
"""A larger batch has only some of its rows computed."""
_MOST_RUNS = 64
"""Of a function in nested loops. Beyond that an inner `vmap` stays as it is."""


def plainly(transformed: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls it with each transform inside replaced by its plain form."""
    runs = [1]

    def loop(function: Function, in_dims: Any, *rest: Any, **named: Any) -> Any:
        size = _batch_size(in_dims, rest[3:])
        if runs[-1] * size > _MOST_RUNS:
            return batched(function, in_dims, *rest, **named)
        runs.append(runs[-1] * size)
        try:
            return _loop(range(size), function, in_dims, *rest, **named)
        finally:
            runs.pop()

    batched = getattr(*entries()[0])
    with contextlib.ExitStack() as undo:
        forms: list[Function] = [loop, _grad_and_value, _jvp, _vjp]
        for (owner, name), plain in zip(entries(), forms):
            either = functools.partial(_unless_transformed, plain, getattr(owner, name))
            undo.enter_context(mock.patch.object(owner, name, either))
        return transformed(*args, **kwargs)


def entries() -> list[tuple[Any, str]]:
    """Every transform is made of these."""
    names = ("grad_and_value_impl", "_jvp_with_argnums", "_vjp_with_argnums")
    modules = torch._functorch
    return [(modules.apis, "vmap_impl"), *((modules.eager_transforms, each) for each in names)]


def entered(at: int, /, *args: Any, **kwargs: Any) -> Any:
    """Inside `plainly`, one of `entries`."""
    rows = _some_rows(args) if at == 0 else None
    return _loop(rows, *args, **kwargs) if rows else getattr(*entries()[at])(*args, **kwargs)


def part_of_a_batch(args: Sequence[Any]) -> Function | None:
    """What cuts `vmap`'s own result down to the rows that its plain form computes."""
    if not (rows := _some_rows(args)):
        return None

    def part(result: Any) -> Any:
        leaves, spec = pytree.tree_flatten(result)
        cut = (
            each if axis is None else torch.stack([each.select(axis, e) for e in rows], axis)
            for each, axis in zip(leaves, _axes(args[2], spec))
        )
        return pytree.tree_unflatten(list(cut), spec)

    return part


def _unless_transformed(plain: Function, own: Function, /, *args: Any, **kwargs: Any) -> Any:
    return (own if torch._C._are_functorch_transforms_active() else plain)(*args, **kwargs)


def _some_rows(args: Sequence[Any]) -> list[int] | None:
    size = _batch_size(args[1], args[5:])
    rows = [(size - 1) * each // (_SOME_ROWS - 1) for each in range(_SOME_ROWS)]
    return rows if size > _MOST_ROWS else None


def _axes(dims: Any, spec: Any) -> list[Any]:
    dims = dims[0] if spec.is_leaf() and isinstance(dims, tuple) else dims
    return pytree._broadcast_to_and_flatten(dims, spec) or []


def _batch_size(in_dims: Any, args: Sequence[Any]) -> int:
    leaves, spec = pytree.tree_flatten(tuple(args))
    sizes = (e.shape[axis] for e, axis in zip(leaves, _axes(in_dims, spec)) if axis is not None)
    return next(sizes, 0)


def _loop(
    rows: Sequence[int], function: Function, in_dims: Any, out_dims: Any, *rest: Any, **named: Any
) -> Any:
    """`rest` is the kind of randomness, the size of a chunk, and then the arguments."""
    leaves, spec = pytree.tree_flatten(rest[2:])
    axes, results = _axes(in_dims, spec), []
    for row in rows:
        own = [e if axis is None else e.select(axis, row) for e, axis in zip(leaves, axes)]
        found, shape = pytree.tree_flatten(function(*pytree.tree_unflatten(own, spec), **named))
        results.append(found)
    columns = zip(zip(*results), _axes(out_dims, shape))
    stacked = [each[0] if axis is None else torch.stack(each, axis) for each, axis in columns]
    return pytree.tree_unflatten(stacked, shape)


def _vjp(function: Function, *args: Any, argnums: Any = None, has_aux: bool = False) -> Any:
    given = list(args)
    places = [argnums] if isinstance(argnums, int) else argnums or range(len(args))
    with torch.enable_grad():
        for at in places:
            given[at] = pytree.tree_map(_apart, given[at])
        result = function(*given)
    result, *aux = result if has_aux else (result,)
    chosen = given[argnums] if isinstance(argnums, int) else tuple(given[at] for at in places)
    return result, lambda upstream, *_, **__: _pulled_back(result, chosen, upstream), *aux


def _grad_and_value(function: Function, argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Any:
    bound = functools.partial(function, **kwargs)
    value, pull_back, *aux = _vjp(bound, *args, argnums=argnums, has_aux=has_aux)
    return pull_back(torch.ones_like(value)), ((value, *aux) if has_aux else value)


def _jvp(
    function: Function, primals: Any, tangents: Any, argnums: Any, *, has_aux: bool, **_: Any
) -> Any:
    """A backward pass is linear in its upstream gradient, and its own gradient is the product."""
    with mock.patch.object(torch.no_grad, "__enter__", _refuse):
        result, pull_back, *aux = _vjp(function, *primals, argnums=argnums, has_aux=has_aux)
    upstream = pytree.tree_map(lambda each: torch.zeros_like(each).requires_grad_(), result)
    return result, _pulled_back(pull_back(upstream), upstream, tangents), *aux


def _refuse(_: Any) -> None:
    raise NotImplementedError("no_grad stops a gradient, and not a tangent")


def _apart(tensor: torch.Tensor) -> torch.Tensor:
    """Its gradient is that of this argument alone, and an outer transform still reaches it."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def _pulled_back(results: Any, inputs: Any, upstream: Any) -> Any:
    leaves, spec = pytree.tree_flatten(inputs)
    pairs = zip(pytree.tree_leaves(results), pytree.tree_leaves(upstream))
    used = [(result, own) for result, own in pairs if result.requires_grad]
    found: Sequence[Any] = [None] * len(leaves)
    if used:
        ends, given = zip(*used)
        found = torch.autograd.grad(ends, leaves, given, create_graph=True, allow_unused=True)
    filled = [torch.zeros_like(leaf) if e is None else e for leaf, e in zip(leaves, found)]
    return pytree.tree_unflatten(filled, spec)
