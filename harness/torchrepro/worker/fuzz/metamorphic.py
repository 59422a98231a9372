"""Programs round one call: a batch in halves, the end of a huge one, a call after its dense twin.

Each is the text of a function that takes the call's own arguments, so that a case can hold it.
"""

from __future__ import annotations

import keyword
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torchrepro.shared.calls.call_changes import Axes
from torchrepro.shared.calls.description import Call
from torchrepro.shared.operators.names import AFTER_DENSE, PAST_2G
from torchrepro.shared.operators.traits import Family


@dataclass(frozen=True)
class Batch:
    """A guess that some inputs' rows give the outputs' rows, each by itself."""

    axes: Axes
    output_axis: int
    has_many_outputs: bool


def can_split(call: Call, axes: Axes) -> bool:
    joins_rows = call.traits.joins_rows or call.arguments.get("scale_grad_by_freq")
    splits_a_table = call.traits.family is Family.EMBEDDING and {"input", "weight"} <= axes.keys()
    return bool(axes) and _can_name(call, axes) and not (joins_rows or splits_a_table)


def in_halves(call: Call, batch: Batch) -> str:
    halves = ", ".join(f"{name}.chunk(2, {axis})" for name, (axis,) in batch.axes.items())
    names = ", ".join(batch.axes)
    loop = f"{names} in zip({halves})" if len(batch.axes) > 1 else f"{names} in {halves}"
    join = f"torch.cat({{}}, {batch.output_axis})"
    many = f"[{join.format('each')} for each in zip(*parts)]"
    return _function(
        "in_halves",
        call,
        "parts = []",
        f"for {loop}:",
        f"    parts.append({_expression(call)})",
        f"return {many if batch.has_many_outputs else join.format('parts')}",
    )


def with_a_twin(call: Call, batch: Batch) -> str:
    """For a batch of one row, which has no halves."""
    twins = [
        f"{name} = torch.cat([{name}, {name}], {axis})" for name, (axis,) in batch.axes.items()
    ]
    return _function("with_a_twin", call, *twins, *_last_rows(call, batch, "1"))


def past_2g(call: Call, batch: Batch, most_elements: int) -> Call:
    """The batch is repeated until its largest tensor has 2^31 elements. Its end must not change."""
    first, (axis,) = next(iter(batch.axes.items()))
    growth = max(most_elements // call.tensors[first].count, 1)
    lines = [f"rows, times = {first}.size({axis}), 2**31 // ({first}.numel() * {growth}) + 2"]
    for name, (axis,) in batch.axes.items():
        repeats = [
            "times" if each == axis else "1" for each in range(len(call.tensors[name].shape))
        ]
        lines.append(f"{name} = {name}.repeat({', '.join(repeats)})")
    name = f"{call.name}{PAST_2G}"
    return replace(
        as_a_program(call, _function(name, call, *lines, *_last_rows(call, batch, "rows"))),
        reference=_function("one_batch", call, f"return {_expression(call)}"),
    )


def after_dense(call: Call) -> Call | None:
    """A library may keep a plan from an earlier call with the same sizes and other strides."""
    if not (call.returns_one and _can_name(call, call.tensors)):
        return None
    names = ", ".join(call.tensors)
    lines = [
        f"def call({names}):",
        f"    return {_expression(call)}",
        "def dense(x):",
        "    return x.new_empty(x.shape).copy_(x.detach()).requires_grad_(x.requires_grad)",
        f"first = call(*map(dense, [{names}]))",
        "if first.requires_grad:",
        "    first.backward(first.new_ones(first.shape))",
        f"return call({names})",
    ]
    return as_a_program(call, _function(f"{call.name}{AFTER_DENSE}", call, *lines))


def as_a_program(call: Call, source: str) -> Call:
    name = source.partition("(")[0].removeprefix("def ")
    return replace(call, operator=name, source=source, positional=0)


def _can_name(call: Call, tensors: Iterable[str]) -> bool:
    """Whether a function can take its arguments, with each of those tensors as one of them."""
    is_plain = all(call.arguments.get(name) == {"tensor": name} for name in tensors)
    has_names = all(each.isidentifier() and not keyword.iskeyword(each) for each in call.arguments)
    return is_plain and has_names and not call.source


def _last_rows(call: Call, batch: Batch, rows: str) -> list[str]:
    cut = f"{{}}.narrow({batch.output_axis}, -{rows}, {rows}).clone()"
    many = f"[{cut.format('each')} for each in whole]"
    return [
        f"whole = {_expression(call)}",
        f"return {many if batch.has_many_outputs else cut.format('whole')}",
    ]


def _function(name: str, call: Call, *lines: str) -> str:
    return f"def {name}({', '.join(call.arguments)}):\n" + "".join(f"    {e}\n" for e in lines)


def _expression(call: Call) -> str:
    words = [e if index < call.positional else f"{e}={e}" for index, e in enumerate(call.arguments)]
    return f"{call.operator.replace('torch.nn.functional.', 'F.')}({', '.join(words)})"
