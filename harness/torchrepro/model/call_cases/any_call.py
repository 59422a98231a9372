"""The draft of a case for any call, with the values that a rebuilt call draws."""

import functools
import keyword
import re
from collections.abc import Mapping
from dataclasses import replace

from torchrepro.model.call_cases.draft import Draft, ValuesCode, dense_in_reference
from torchrepro.shared.calls import expressions, input_domains
from torchrepro.shared.calls.description import Call, Layout
from torchrepro.shared.operators.named_axes import NamedAxes

_TAKEN = ("make", "step", "run", "torch", "nn", "F", "y", "dy", "ends", "upstream", "draws")
_HELPERS = ("tensors", "strided", "saved", "wide")
_MARGIN = 256


def draft(
    call: Call,
    *,
    seed: int = 0,
    has_values: bool = False,
    axes: NamedAxes | None = None,
    watched: tuple[str, ...] = (),
    checks_gradient: bool = False,
) -> Draft:
    """The sizes that `axes` names become arguments. A write beside `watched` tensors fails it."""
    is_recorded_whole, axes = bool(axes and call.form), axes or NamedAxes()
    if call.order and call.returns_one and not call.gradients:
        call = replace(call, gradients={"0": Layout((), ())})
    watched = tuple(n for n, each in call.tensors.items() if n in watched and each.storage is None)
    for name in watched:
        layout = call.tensors[name]
        call = call.with_tensor(name, replace(layout, offset=layout.offset + _MARGIN))
    found = Draft(call, has_values=has_values)
    found.has_saved_gradients = has_values and is_recorded_whole
    if seed:
        found.set_up.append(f"draws = Make(seed={seed})")
    found.sizes.update(axes.factors)
    variables = _variables(call)
    for name, layout in call.tensors.items():
        if layout.storage is not None and not has_values:
            _define_shared(found, name, variables[name])
            continue
        values = _values(call, name, "draws" if seed else "make")
        if name in axes.stand_ins:
            values = functools.partial(expressions.stand_in, axes.stand_ins[name])
        names = axes.of.get(name, ())
        found.tensor(name, names, values, variables[name], is_written=name in call.written)
    found.has_dense_reference = not (call.compiled or call.source or is_recorded_whole)
    for name, layout in call.tensors.items() if found.has_dense_reference else ():
        if layout.oddities and layout.storage is None:
            is_fresh = name in call.written and not layout.is_expanded
            (found.fresh if is_fresh else found.set_up).extend(dense_in_reference(variables[name]))
    found.also_checked = [variables[name] for name in call.written]
    made = _expression(found, variables, axes)
    if is_recorded_whole:
        results = [*axes.results, *["_"] * (len(call.outputs) - len(axes.results))]
        found.outputs = [each for each in results if each != "_"]
        found.step.append(f"{', '.join(results)} = {made}")
    else:
        _keep_results(found, made)
    for name in watched:
        found.step = _watching(variables[name], found.step)
    if checks_gradient:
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


def _define_shared(found: Draft, name: str, variable: str) -> None:
    tensors = found.call.tensors
    layout = tensors[name]
    group = [each for each in tensors if tensors[each].storage == layout.storage]
    memory = f"memory{layout.storage}"
    if name == group[0]:
        size = max(tensors[each].offset + tensors[each].span for each in group)
        flat = Layout((size,), (1,), dtype=layout.dtype)
        values = expressions.drawn(input_domains.of(found.call, name), flat, "make", [str(size)])
        code = f"make.tensor({values}, torch.{layout.dtype})"
        found.set_up.append(f"{memory}_start = {code}")
        found.fresh.append(f"{memory} = {memory}_start.clone()")
    view = f"{memory}.as_strided({layout.shape}, {layout.strides}, {layout.offset})"
    if layout.requires_grad:
        view += ".detach().requires_grad_()"
        found.differentiated.append(f'"{variable}": {variable}')
    found.fresh.append(f"{variable} = {view}")


def _values(call: Call, name: str, maker: str) -> ValuesCode | None:
    """None stands for plain normal values."""
    draw = input_domains.of(call, name)
    if draw == input_domains.Draw(input_domains.Shape.NORMAL) and maker == "make":
        return None
    return functools.partial(expressions.drawn, draw, call.tensors[name], maker)


def _expression(found: Draft, variables: Mapping[str, str], axes: NamedAxes) -> str:
    call = found.call
    words = []
    for at, (name, value) in enumerate(call.arguments.items()):
        is_default = value is None and not call.source and not name.startswith("running_")
        if name in axes.defaults:
            items = value if isinstance(value, list) else [value]
            is_default = all(each == axes.defaults[name] for each in items)
        if is_default and at >= call.positional and not call.reference:
            continue
        code = expressions.argument(value, variables, call.device)
        if isinstance(value, int) and name in axes.spelt_in:
            code = found.size(axes.spelt_in[name][0], value)
        elif name in axes.spelt_in:
            code = expressions.tupled(list(map(found.size, axes.spelt_in[name], value)))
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
