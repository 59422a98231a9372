"""Which of an operator's results are specified, and what each is called."""

from __future__ import annotations

import functools
from typing import Any, Union

import torch

from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.tensors.trees import tensors_in

Results = dict[str, Union[torch.Tensor, list[torch.Tensor]]]


def named(call: OpCall, returned: Any) -> Results:
    """What a call returned, and the arguments that it wrote to."""
    names = _names(call.operator.function)
    values = returned if len(names) > 1 else [returned]
    found: Results = {}
    for place, (name, value) in enumerate(zip(names, values)):
        if value is None or not _is_specified(call, place):
            continue
        if isinstance(value, (list, tuple)):
            found[name] = tensors_in(value)
        elif call.traits.has_open_tail and call.given("offs") is not None and value.dim() == 2:
            axis = call.arguments["self"].dim() - 2
            found[name] = value.narrow(axis, 0, int(call.arguments["offs"][-1]))
        else:
            found[name] = value if isinstance(value, torch.Tensor) else _as_tensor(value)
    for name in call.written_names:
        value = call.arguments.get(name)
        if name not in names and tensors_in(value):
            found[name] = value if isinstance(value, torch.Tensor) else tensors_in(value)
    return found


def flat(results: Results) -> dict[str, torch.Tensor]:
    """Those in a list are numbered, as `self0` and `self1`."""
    found = {}
    for name, value in results.items():
        if isinstance(value, list):
            found.update({f"{name}{place}": each for place, each in enumerate(value)})
        else:
            found[name] = value
    return found


def specified(call: OpCall) -> tuple[int, ...] | None:
    """The positions of the results that have a defined value, unless all of them do."""
    count = len(_names(call.operator.function))
    places = tuple(place for place in range(count) if _is_specified(call, place))
    return places if len(places) < count else None


def updated(call: OpCall) -> tuple[str, ...]:
    """The arguments whose new values build on their old ones. The others may hold anything."""
    if call.traits.overwrites:
        return ()
    return tuple(name for name in call.written_names if name not in call.operator.outs)


def stored_and_lost(call: OpCall) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The values that it stores by index, and those that another one replaces in this run."""
    source, given = call.traits.stores_by_index, call.arguments
    if source is None or source not in given or given.get("accumulate") or given.get("reduce"):
        return None
    values, target = given[source], torch.zeros_like(given["self"], dtype=torch.float64)
    numbers = torch.arange(1, values.numel() + 1, dtype=torch.float64, device=values.device)
    numbers = numbers.view(values.shape)
    marks = {name: target.new_empty(0) for name in call.operator.outs}
    marks.update({"self": target, source: numbers})
    is_lost = ~torch.isin(numbers, call.changed(marks).run().to(numbers))
    if source == "src":  # Only the part of it that the index covers is stored.
        covered = tuple(map(slice, given["index"].shape))[: values.dim()]
        values, is_lost = values[covered], is_lost[covered]
    return values, values[is_lost]


def _is_specified(call: OpCall, place: int) -> bool:
    given = call.arguments
    mask = given.get("output_mask") or given.get("grad_input_mask") or ()
    return bool(mask[place]) if place < len(mask) else call.traits.defines(place, call.given)


@functools.cache
def _names(function: Any) -> tuple[str, ...]:
    """A result that is an argument has that argument's name."""
    schema = function._schema
    written = [e for e in schema.arguments if e.alias_info and e.alias_info.is_write]
    names = []
    for place, each in enumerate(schema.returns):
        sets = each.alias_info.before_set if each.alias_info else None
        same = (e.name for e in written if e.alias_info.before_set == sets)
        own = each.name or ("output" if len(schema.returns) == 1 else f"output{place}")
        names.append(next(same, own))
    return tuple(names)


def _as_tensor(number: Any) -> torch.Tensor:
    dtype = torch.float64 if isinstance(number, float) else None
    return torch.tensor(number, dtype=dtype, device="cpu")
