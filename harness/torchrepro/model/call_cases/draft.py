"""One call on its way to being a case: its named sizes, set-up lines and step."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from torchrepro.model.call_cases.strides import laid_out
from torchrepro.shared.calls.description import Call, Layout
from torchrepro.shared.calls.expressions import literal, tupled

ValuesCode = Callable[[Sequence[str]], str]
"""From a tensor's sizes to the code of valid values."""


def dense_in_reference(variable: str) -> list[str]:
    """A float64 kernel shares the faults that a layout causes."""
    dense = f"{variable}.clone(memory_format=torch.contiguous_format)"
    return ["if make.is_reference:", f"    {variable} = {dense}"]


class Draft:
    def __init__(self, call: Call, *, has_values: bool = False) -> None:
        self.call = call
        self.has_values = self.has_saved_gradients = has_values
        self.has_dense_reference = False
        self.sizes: dict[str, int] = {}
        self.set_up: list[str] = []
        self.parameters: list[str] = []
        """The case's own that are no sizes."""
        self.fresh: list[str] = []
        """The step's first lines, which make the tensors that the call writes to."""
        self.step: list[str] = []
        self.outputs = ["y"]
        """The variables of the operator's results, in its order. With none, `y` is a list."""
        self.other_results: list[str] = []
        """More entries of the dict that the step returns."""
        self.also_checked: list[str] = []
        self.differentiated: list[str] = []
        """Entries of the dict of inputs that get gradients."""

    def size(self, name: str, value: int) -> str:
        """Code for a size: `name`, unless that stands for another value, as in a mismatch."""
        if not name or value == 0:
            return str(value)
        if name.isidentifier():
            return name if self.sizes.setdefault(name, value) == value else str(value)
        factors = [int(f) if f.isdigit() else self.sizes.get(f, 0) for f in name.split(" * ")]
        return name if math.prod(factors) == value else str(value)

    def tensor(
        self,
        name: str,
        axes: Sequence[str],
        values: ValuesCode | None = None,
        variable: str = "",
        *,
        is_written: bool = False,
    ) -> str:
        """Define the argument `name`, whose last axes are called `axes`, and give its variable."""
        layout, variable = self.call.tensors[name], variable or name
        names = [*[""] * len(layout.shape), *axes][len(axes) :]
        sizes = [self.size(each, size) for each, size in zip(names, layout.shape, strict=True)]
        if is_written and not layout.is_expanded:
            start = f"{variable}_start"
            dense = Draft(self.call.with_tensor(name, layout.dense()), has_values=self.has_values)
            dense.sizes, dense.set_up = self.sizes, self.set_up
            dense.differentiated = self.differentiated
            dense.tensor(name, axes, values, start)
            kept = layout.dense() if layout.requires_grad else layout
            self.fresh.append(f"{variable} = {laid_out(kept, sizes, lambda _: f'{start}.clone()')}")
            return variable
        if self.has_values:
            code = self.saved(name, layout, sizes)
        else:
            code = laid_out(layout, sizes, lambda shape: _stand_in(layout, shape, values))
        if layout.device != self.call.device:
            code += ".cpu()"
        self.set_up.append(f"{variable} = {code}")
        if layout.requires_grad:
            self.differentiated.append(f'"{variable}": {variable}')
        return variable

    def saved(self, name: str, layout: Layout, sizes: Sequence[str]) -> str:
        """As sizes shrink, the saved values are cut to fit."""

        def values(shape: Sequence[str]) -> str:
            return f'make.tensor(saved("{name}", {tupled(shape)}){_requires_grad(layout)})'

        return laid_out(layout, sizes, values, are_saved=True)

    def keywords(self, **defaults: Any) -> list[str]:
        """`name=value` for each of these arguments that is not at its default."""
        given = {name: self.call.arguments.get(name, each) for name, each in defaults.items()}
        return [f"{name}={literal(each)}" for name, each in given.items() if each != defaults[name]]

    def calls(self, function: str, *arguments: str, results: str = "y") -> None:
        self.step.append(f"{results} = {function}({', '.join(arguments)})")

    def module(self, variable: str, code: str, weights: Sequence[str], suffix: str = "") -> None:
        """`weights` names the call's tensors in the order of the module's parameters."""
        layouts = [self.call.tensors[name] for name in weights]
        dtype = _dtype(layouts[0], ", ")
        self.set_up.append(f"{variable} = make.module({code}{dtype}){suffix}")
        if self.has_values:
            names = ", ".join(f'"{name}"' for name in weights)
            self.set_up += [
                f"for name, weight in zip([{names}], {variable}.parameters()):",
                "    weight.detach().copy_(saved(name, weight.shape))",
            ]
        if any(each.requires_grad for each in layouts):
            self.differentiated.append(f"**dict({variable}.named_parameters())")
        else:
            self.set_up.append(f"{variable}.requires_grad_(False)")

    def used_sizes(self, code: str) -> dict[str, int]:
        """In the order in which the code names them."""
        words = re.findall(r"\b\w+\b(?!=)", code)
        return {word: self.sizes[word] for word in words if word in self.sizes}


def _dtype(layout: Layout, before: str) -> str:
    return "" if layout.dtype == "float32" else f"{before}torch.{layout.dtype}"


def _requires_grad(layout: Layout) -> str:
    return ", requires_grad=True" if layout.requires_grad else ""


def _stand_in(layout: Layout, shape: Sequence[str], values: ValuesCode | None) -> str:
    wanted = _requires_grad(layout)
    if values is None and layout.is_float:
        return f"make.randn({', '.join(shape) or '()'}{_dtype(layout, ', dtype=')}{wanted})"
    drawn = values(shape) if values else f"torch.randint(100, {tupled(shape)})"
    return f"make.tensor({drawn}, torch.{layout.dtype}{wanted})"
