"""What a bundled fault needs of a call, and whether another call has that."""

import ast
import contextlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torchrepro.shared.calls import call_changes
from torchrepro.shared.calls.description import Call
from torchrepro.shared.operators.formats import HALVES
from torchrepro.shared.operators.table import plain_name

NARROW, GRADIENT, EMPTY = "16 bits", "gradient", "empty"
_LEAST_COUNTED_POWER = 12
_GRID = 65_535
_EXTREME = 1e3
_SAY_NOTHING = ("eps", "momentum", "inplace", "cudnn_enabled", "ignore_index", "_stacklevel")
_SHAPES = ("size", "output_size", "normalized_shape", "shape", "dim", "dims")


@dataclass(frozen=True)
class Trigger:
    """Of one variant that was seen to fail. It is derived from the calls that the variant makes."""

    case: str
    variant: str
    device: str
    compiled: bool
    operator: str
    """The one that the case is about."""
    traits: tuple[str, ...] = ()
    """All that is unusual in its call."""
    edge: tuple[str, ...] = ()
    """What the case's healthy variants lack."""
    operators: tuple[str, ...] = ()
    """In compiled code, all that are compiled together."""
    has_extreme_values: bool = False

    def is_met(self, call: Call, operators: Collection[str] = ()) -> bool:
        """`operators` are those of a compiled graph."""
        if (self.device, self.compiled) != (call.device, call.compiled):
            return False
        if self.compiled:
            return set(self.operators) <= set(operators) and set(self.traits) <= unusual(call)
        return self.operator == plain_name(call.name) and has_all(call, (*self.traits, *self.edge))


@dataclass(frozen=True)
class Triggers:
    about: str = ""
    triggers: tuple[Trigger, ...] = ()


def names_in(source: str) -> set[str]:
    words = {plain_name(re.sub(r"_\d+$", "", each)) for each in re.findall(r"[A-Za-z_]\w*", source)}
    return words | ({"setitem"} if re.search(r"\] [-+*]?= ", source) else set())


def without(constant: object) -> str:
    """An item of a compiled fault's edge: with this argument, its operator was right."""
    return f"not {constant!r}"


def is_spared(trigger: Trigger, source: str) -> bool:
    """Whether each call of its operator there has an argument that made the case healthy."""
    calls = [
        {without(value) for each in (*node.args, *node.keywords) for value in _constant(each)}
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call)
        if plain_name(ast.unparse(node.func).rpartition(".")[2]) == trigger.operator
    ]
    return bool(calls) and all(each.intersection(trigger.edge) for each in calls)


def _constant(node: Any) -> Iterator[object]:
    with contextlib.suppress(ValueError):
        yield ast.literal_eval(node.value if isinstance(node, ast.keyword) else node)


def oddities(call: Call) -> set[str]:
    """Its dtype and its inputs' layouts, where they are not the plainest."""
    dtype = call_changes.working_dtype(call)
    found = {each for layout in call.tensors.values() for each in layout.oddities}
    if dtype != "float32":
        found.add(NARROW if dtype in HALVES else dtype)
    return found


def unusual(call: Call) -> set[str]:
    """What a call has that the plainest call of its operator lacks."""
    found = oddities(call)
    if call.compiled:
        return found
    found.update(f"{name} is {each}" for name, e in call.tensors.items() for each in e.oddities)
    found.update(_of_arguments(call))
    if "attn_mask" in call.tensors and not call.flags.autocast:
        mask = call.tensors["attn_mask"]
        if mask.dtype not in ("bool", call_changes.main_dtype(call)):
            found.add(f"attn_mask is {mask.dtype}")
    flags = {
        GRADIENT: call.order,
        "autocast": call.flags.autocast,
        "deterministic": call.flags.deterministic or call.flags.deterministic_algorithms,
        EMPTY: any(not each.count for each in call.tensors.values()),
    }
    return found | {name for name, is_set in flags.items() if is_set}


def sizes(call: Call) -> set[str]:
    """The round limits that it passes, and its axes of size 1."""
    most = max((each.count for each in call.tensors.values()), default=0)
    found = {f"2^{power} elements" for power in range(_LEAST_COUNTED_POWER, most.bit_length())}
    found.add(call_changes.working_dtype(call))
    for name, shape in shapes_of(call):
        found.update(f"{name} has 1 at {axis}" for axis, n in enumerate(shape) if n == 1)
        found.update(f"{name} passes 65,535 at {a}" for a, n in enumerate(shape) if n > _GRID)
    return found


def exact(call: Call) -> set[str]:
    found = {
        f"{name} has {n} at {a}" for name, shape in shapes_of(call) for a, n in enumerate(shape)
    }
    plain = (each for each in call.arguments.items() if not isinstance(each[1], Mapping))
    return found | {f"{name}={_collapsed(value)}" for name, value in plain}


def has_all(call: Call, traits: Iterable[str]) -> bool:
    own, shapes = unusual(call) | sizes(call) | exact(call), dict(shapes_of(call))

    def is_over(trait: str) -> bool:
        found = re.fullmatch(r"(\w+) has over (\d+) at (\d+)", trait)
        axes = shapes.get(found[1], ())[int(found[3]) :] if found else ()
        return bool(found and axes and axes[0] > int(found[2]))

    return all(each in own or is_over(each) for each in traits)


def has_extreme_values(call: Call) -> bool:
    return any(
        (values.had_non_finite and "mask" not in name) or max(-values.low, values.high) >= _EXTREME
        for name, each in call.tensors.items()
        if each.is_float and (values := each.values)
    )


def power_of(trait: str) -> int | None:
    found = re.fullmatch(r"2\^(\d+) elements", trait)
    return int(found[1]) if found else None


def shapes_of(call: Call) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield from ((name, each.shape) for name, each in call.tensors.items())
    for name in ("size", "output_size"):
        value = call.arguments.get(name)
        if isinstance(value, list) and all(type(each) is int for each in value):
            yield name, tuple(value)


def _of_arguments(call: Call) -> Iterator[str]:
    for name, value in call.arguments.items():
        value = _collapsed(value)
        if name in _SAY_NOTHING or name in _SHAPES or name.startswith("argument"):
            continue
        if isinstance(value, Mapping) and name in ("out", "attn_mask", "per_sample_weights"):
            yield f"given {name}"
        elif value is True or (isinstance(value, str) and value not in ("mean", "zeros")):
            yield f"{name}={value}"
        elif name in ("stride", "dilation", "groups") and value not in (None, 1, []):
            yield f"{name} above 1"


def _collapsed(value: Any) -> Any:
    is_uniform = isinstance(value, list) and value and all(each == value[0] for each in value)
    return value[0] if is_uniform else value
