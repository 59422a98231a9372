"""Short chains of views and in-place operators, in which a compiler must follow the aliasing.

Every statement takes any sizes and keeps the number of axes, so each can be left out in shrinking.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchrepro.shared.calls.description import Call
from torchrepro.worker.fuzz.sampler import CallSampler, generates

VIEWS, NETWORK, MODULES, FUNCTIONS = NAMES = ("chain", "network", "modules", "functions")
_START = "v, kept = x, []"
_END = "return (x + 0, y + 0, v * 2, *kept)"
_CALLED = re.compile(r"\.(?:functional_call\()?(\w+)(?:\(|, \{)")
_VIEWS = (
    "v = v.transpose({a}, {b})",
    "v = v.movedim({a}, {b})",
    "v = v[1:]",
    "v = v[..., ::2]",
    "v = v[..., 1:]",
    "v = v.narrow({a}, 0, 1)",
    "v = v.chunk(2, {a})[-1]",
    "v = v.select({a}, -1).unsqueeze({b})",
    "v = v.diagonal(0, {a}, {b}).unsqueeze({a})",
    "v = v.unfold({a}, 1, 2).squeeze(-1)",
    "v = x",
    "v = y",
)
# Each makes a new tensor, so that no update reads what it is writing.
_OPERANDS = (
    "v.flip({a})",
    "v.roll(1, {a})",
    "v.sin()",
    "v.cumsum({a})",
    "v.softmax({a})",
    "v.sum({a}, keepdim=True)",
    "v.amax({a}, keepdim=True)",
    "v.narrow({a}, 0, 1).clone()",
    "x.mean()",
    "y.mean()",
)
_UPDATES = (
    "v.add_({operand})",
    "v.sub_({operand}, alpha=2)",
    "v.mul_({operand})",
    "v.copy_({operand})",
    "v.zero_()",
    "v.neg_()",
    "v.tril_()",
    "v.cumsum_({a})",
    "v[0] = 3",
    "v[..., -1] += 1",
    "v[1:] = v[:-1].clone()",
    "v[torch.arange(0, len(v), 2, device=v.device)] = 2",
    "v.index_fill_({a}, torch.zeros(1, dtype=torch.int64, device=v.device), -1)",
    "v.index_add_({a}, torch.arange(v.size({a}), device=v.device).flip(0), v.cos())",
    "torch._foreach_add_([v], [v.flip({a})])",
)
_OTHERS = (
    "v = v + {operand}",
    "v = v.clone()",
    "v = torch.cat([v, v * 2], {a})",
    "v = F.pad(v, (1, 2))",
    "v = v.slice_scatter(v.narrow({a}, 0, 1) * 2, {a}, 0, 1)",
    "kept.append({operand})",
    "kept.append(v)",
)


@generates(VIEWS, weight=3)
def chain(_: str, draw: CallSampler) -> Call:
    rank = draw.one(2, 2, 3)
    statements = []
    for kind in [
        _VIEWS,
        _UPDATES,
        *draw.rng.choices((_VIEWS, _UPDATES, _OTHERS), k=draw.one(2, 4, 6)),
    ]:
        a, b = draw.rng.sample(range(rank), 2)
        operand = draw.one(*_OPERANDS).format(a=a)
        statements.append(draw.one(*kind).format(a=a, b=b, operand=operand))
    learns = draw.chance(0.4)  # A tensor that needs a gradient cannot be updated in place.
    start = ["x, y = x * 1, y * 1"] if learns else []
    draw.dtype = draw.one("float32", "float32", "float64", "bfloat16")
    return draw.program(
        source(f"{VIEWS}(x, y)", statements, _END, start),
        x=draw.tensor(*draw.sizes(rank, 2), grad=learns),
        y=draw.tensor(*draw.sizes(rank, 2), grad=learns),
    )


def source(head: str, statements: list[str], end: str, start: Sequence[str] = ()) -> str:
    return f"def {head}:\n" + "".join(f"    {e}\n" for e in [*start, _START, *statements, end])


def shorter(call: Call) -> Iterator[Call]:
    """The chain without a half of its statements, or without one, from the last on."""
    lines = (call.source or "").splitlines(keepends=True)
    first, end = lines.index(f"    {_START}\n") + 1, len(lines) - 1
    middle = (first + end) // 2
    halves = [(middle, end), (first, middle)] if end - first > 3 else []
    for start, stop in [*halves, *((at, at + 1) for at in reversed(range(first, end)))]:
        yield replace(call, source="".join(lines[:start] + lines[stop:]))


def with_one_view(call: Call) -> Iterator[tuple[str, Call]]:
    """For each of its views, the view's name and a chain that only adds 1 through it."""
    head, _, rest = (call.source or "").partition(_START)
    views = [re.sub(r"\\{[ab]\\}", r"\\d", re.escape(each)) for each in _VIEWS if "v = v" in each]
    for line in dict.fromkeys(each.strip() for each in rest.splitlines()):
        if any(re.fullmatch(each, line) for each in views):
            source = head + "\n    ".join([_START, line, "v.add_(1)", _END]) + "\n"
            yield (_CALLED.findall(line) or ["a slice"])[0], replace(call, source=source)


def operators(call: Call) -> list[str]:
    """Those that are not views, since a fault that needs a view seldom needs a certain one."""
    statements = (call.source or "").partition(_START)[2].partition("return")[0]
    views = set(_CALLED.findall(" ".join(_VIEWS)))
    names = set(_CALLED.findall(statements)) - views - {"size", "append"}
    return sorted(names | ({"setitem"} if re.search(r"\] \+?= ", statements) else set()))
