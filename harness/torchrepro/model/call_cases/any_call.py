"""The draft of a case for any call, with the values that a rebuilt call draws."""

from __future__ import annotations

import functools
import keyword
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torchrepro.model.call_cases.draft import Draft, Shape, dense_in_reference, literal
from torchrepro.model.call_cases.strides import tupled
from torchrepro.shared.calls import call_changes, input_domains
from torchrepro.shared.calls.description import Call, Layout
from torchrepro.shared.calls.input_domains import Draw

_TAKEN = ("make", "step", "run", "torch", "nn", "F", "y", "dy", "ends", "upstream", "draws")
_HELPERS = ("tensors", "strided", "saved", "wide")
_MARGIN = 256


def draft(
    call: Call,
    *,
    seed: int = 0,
    has_values: bool = False,
    names_sizes: bool = False,
    watched: tuple[str, ...] = (),
    checks_slopes: bool = False,
) -> Draft:
    """It fails if anything is written beside the `watched` tensors."""
    if call.order and call.returns_one and not call.gradients:
        call = replace(call, gradients={"0": Layout((), ())})
    watched = tuple(n for n, each in call.tensors.items() if n in watched and each.storage is None)
    for name in watched:
        layout = call.tensors[name]
        call = call.with_tensor(name, replace(layout, offset=layout.offset + _MARGIN))
    found = Draft(call, has_values=has_values)
    found.has_saved_gradients = False
    if seed:
        found.set_up.append(f"draws = Make(seed={seed})")
    sizes = _size_names(call) if names_sizes else {}
    variables = _variables(call)
    for name, layout in call.tensors.items():
        if layout.storage is not None and not has_values:
            _define_shared(found, name, variables[name])
            continue
        axes = [sizes.get(size, "") for size in layout.shape]
        values = _values(input_domains.of(call, name), layout, "draws" if seed else "make")
        found.tensor(name, axes, values, variables[name], is_written=name in call.written)
    found.has_dense_reference = not (call.compiled or call.source)
    for name, layout in call.tensors.items() if found.has_dense_reference else ():
        if layout.oddities and layout.storage is None:
            is_fresh = name in call.written and not layout.is_expanded
            (found.fresh if is_fresh else found.set_up).extend(dense_in_reference(variables[name]))
    found.also_checked = [variables[name] for name in call.written]
    made = _expression(found, variables, sizes)
    _keep_results(found, made)
    for name in watched:
        found.step = _watching(variables[name], found.step)
    if checks_slopes:
        floats = [variables[name] for name, each in call.tensors.items() if each.is_float]
        found.step += _against_finite_differences(made, ", ".join(floats))
    return found


def definitions(call: Call) -> list[str]:
    """The functions that its case calls."""
    return [each for each in (call.source, call.reference) if each]


def _variables(call: Call) -> dict[str, str]:
    taken = {*_TAKEN, *_HELPERS, *map(_defined, definitions(call))}
    found = {}
    for name in call.tensors:
        variable = re.sub(r"^(self|input)(?=\d*$)", "x", re.sub(r"\W", "_", name))
        while variable in taken or keyword.iskeyword(variable):
            variable += "_"
        taken.add(variable)
        found[name] = variable
    return found


def _size_names(call: Call) -> dict[int, str]:
    sizes = dict.fromkeys(n for each in call.tensors.values() for n in each.shape if n > 1)
    free = [n for n in sizes if call_changes.can_resize(call, call_changes.anywhere(call, n))]
    return {size: f"size{number}" for number, size in enumerate(free)}


def _define_shared(found: Draft, name: str, variable: str) -> None:
    tensors = found.call.tensors
    layout = tensors[name]
    group = [each for each in tensors if tensors[each].storage == layout.storage]
    memory = f"memory{layout.storage}"
    if name == group[0]:
        size = max(tensors[each].offset + tensors[each].span for each in group)
        flat = Layout((size,), (1,), dtype=layout.dtype)
        values = _values(input_domains.of(found.call, name), flat, "make", is_explicit=True)
        assert values
        code = f"make.tensor({values(Shape([str(size)]))}, torch.{layout.dtype})"
        found.set_up.append(f"{memory}_start = {code}")
        found.fresh.append(f"{memory} = {memory}_start.clone()")
    view = f"{memory}.as_strided({layout.shape}, {layout.strides}, {layout.offset})"
    if layout.requires_grad:
        view += ".detach().requires_grad_()"
        found.differentiated.append(f'"{variable}": {variable}')
    found.fresh.append(f"{variable} = {view}")


def _values(draw: Draw, layout: Layout, maker: str, *, is_explicit: bool = False) -> Any:
    """As `rebuilding.drawn` makes them. None stands for plain normal values."""
    is_plain = draw.shape is input_domains.Shape.NORMAL and draw.high == 1 and maker == "make"
    return None if is_plain and not is_explicit else functools.partial(_drawn, draw, layout, maker)


def _drawn(draw: Draw, layout: Layout, maker: str, shape: Shape) -> str:
    is_wide = layout.dtype in ("float64", "complex64", "complex128")
    how = f"{shape}, dtype=torch.{layout.dtype}" if is_wide else str(shape)
    if draw.shape is input_domains.Shape.NORMAL:
        return f"{maker}.randn({how})" + ("" if draw.high == 1 else f" * {draw.high!r}")
    if draw.shape is input_domains.Shape.UNIFORM:
        width = float(f"{draw.high - draw.low:.15g}")
        shift = f" {'-' if draw.low < 0 else '+'} {abs(draw.low)!r}" if draw.low else ""
        return f"{maker}.rand({how}) * {width!r}{shift}"
    if draw.shape is input_domains.Shape.WHOLE:
        return f"{maker}.randint({int(draw.low)}, {int(draw.high) + 1}, {shape})"
    if draw.shape is input_domains.Shape.MASK:
        return f"{maker}.rand({shape}) < 0.75"
    count = " * ".join(shape.sizes) or "1"
    if draw.shape is input_domains.Shape.RISING:
        return f"torch.arange({count}).view({shape}) * {int(draw.high) // max(layout.count, 1)}"
    return _items(draw, layout, shape, count)


def _items(draw: Draw, layout: Layout, shape: Shape, count: str) -> str:
    is_complex = "complex" in layout.dtype
    items = [float(each) if isinstance(each, str) else each for each in draw.items]
    items = items[: max(layout.count, 1) * (2 if is_complex else 1)]
    dtype = ", dtype=torch.float64" if layout.is_float else ""
    if len(items) == 1:
        return f"torch.full({shape}, {literal(items[0])}{dtype})"
    code = f"torch.tensor([{', '.join(map(literal, items))}]{dtype})"
    if is_complex:
        code = f"torch.view_as_complex({code}.view(-1, 2))"
    given = len(items) // (2 if is_complex else 1)
    if count.replace(" * ", "").isdecimal() and given == math.prod(map(int, shape.sizes)):
        return f"{code}.view({shape})"
    return f"{code}[torch.arange({count}) % {given}].view({shape})"


def _expression(found: Draft, variables: Mapping[str, str], sizes: Mapping[int, str]) -> str:
    call = found.call
    words = []
    for at, (name, value) in enumerate(call.arguments.items()):
        is_default = value is None and not call.source and not name.startswith("running_")
        if is_default and at >= call.positional and not call.reference:
            continue
        if name in call_changes.SHAPES and isinstance(value, list) and sizes:
            code = tupled([found.size(sizes.get(each, ""), each) for each in value])
        else:
            code = _argument(value, variables, call.device)
        if at >= call.positional:
            code = f'**{{"{name}": {code}}}' if keyword.iskeyword(name) else f"{name}={code}"
        words.append(code)
    function = _function(call)
    if call.compiled or call.reference:
        own = f"make.compile({function})" if call.compiled else function
        if call.reference:
            own = f"{_defined(call.reference)} if make.is_reference else {own}"
        found.set_up.append(f"run = {own}")
        function = "run"
    elif function.startswith("torch.Tensor.") and call.positional and words[0].isidentifier():
        function = f"{words.pop(0)}.{call.name}"
    return f"{function}({', '.join(words)})"


def _keep_results(found: Draft, made: str) -> None:
    call = found.call
    if call.returns_one:
        found.step.append(f"y = {made}")
        return
    found.outputs = []
    if call.specified is None:
        found.step.append(f"y = tensors({made})")
    else:
        found.step += [f"y = {made}", f"y = tensors([y[at] for at in {call.specified}])"]
    found.other_results.insert(0, '**{f"y{at}": each for at, each in enumerate(y)}')


def _watching(x: str, step: list[str]) -> list[str]:
    """It asserts, since a reference could write beside the tensor too."""
    memory, beside = f"{x}._base", f"beside_{x}"
    return [
        "if not make.is_reference:",
        f"    {beside} = torch.ones_like({memory}, dtype=torch.bool)",
        f"    {beside}.as_strided({x}.shape, {x}.stride(), {x}.storage_offset()).fill_(False)",
        f"    round_{x} = {memory}[{beside}]",
        *step,
        f"assert make.is_reference or torch.allclose({memory}[{beside}], round_{x}, 0, 0, "
        f'equal_nan=True), "it wrote outside {x}"',
    ]


def _against_finite_differences(made: str, floats: str) -> list[str]:
    """A reference would run the same wrong backward formula."""
    return [
        f"wide = [e.to(torch.promote_types(e.dtype, torch.float64)).clone() for e in [{floats}]]",
        f"assert make.is_reference or torch.autograd.gradcheck(lambda {floats}: {made}, wide, "
        'nondet_tol=1e-9, fast_mode=True, raise_exception=False), "the gradient is not the slope"',
    ]


def _function(call: Call) -> str:
    if call.source:
        return _defined(call.source)
    if call.is_overload:
        return f"torch.ops.{call.operator}"
    return call.operator.replace("torch.nn.functional.", "F.")


def _defined(source: str) -> str:
    return str(re.findall(r"^def (\w+)", source, re.MULTILINE)[-1])


def _argument(value: Any, variables: Mapping[str, str], device: str) -> str:
    def items(held: Any) -> list[str]:
        return [_argument(each, variables, device) for each in held]

    if isinstance(value, (list, tuple)):
        return f"[{', '.join(items(value))}]"
    if not isinstance(value, Mapping):
        return "make.device" if value == device else literal(value)
    ((kind, held),) = value.items()
    if kind == "tensor":
        return variables[held]
    if kind in ("tuple", "slice"):
        return tupled(items(held)) if kind == "tuple" else f"slice({', '.join(items(held))})"
    if kind == "device":
        return "make.device" if held == device else literal(held)
    if kind in ("float", "complex"):
        return f'{kind}("{held}")'
    if kind == "dtype" and re.search("float|complex", held):
        return f"make.dtype(torch.{held})"
    return "..." if kind == "ellipsis" else f"torch.{held}"
