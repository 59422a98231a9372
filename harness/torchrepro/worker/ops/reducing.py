"""Looking into a faulty call: whether it fails alone, what it needs, and the ways round it."""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace

import torch

from torchrepro.shared import smallest
from torchrepro.shared.calls import call_changes
from torchrepro.shared.calls.call_changes import Axes
from torchrepro.shared.calls.description import Call, Flags, Layout, tensor_names
from torchrepro.shared.calls.judgements import Investigation, Judgement, worst_order
from torchrepro.shared.protocol import FaultKind, Outcome
from torchrepro.worker.ops import judging, ways_round

Judge = Callable[[Call, int], Judgement]
"""It gets the seed of the made-up values."""

# These read what their forward pass kept, for which made-up values would be invalid.
_NEEDS_ITS_FORWARD = re.compile(r"(attention|rnn|lstm|gru|ctc|bag|max_pool|cudnn).*backward")
_FLAG_WORDS = {
    "autocast": "autocast to {}",
    "deterministic_algorithms": "deterministic algorithms",
    "onednn": "oneDNN off",
    "cudnn": "cuDNN off",
    "benchmark": "cuDNN's benchmark mode",
    "deterministic": "deterministic cuDNN",
    "tf32": "TF32 off",
    "matmul_tf32": "TF32 matrix products",
    "attention_off": "attention without {}",
    "grad": "no_grad",
}
_MOST_SHAPES_NAMED = 4


def investigate(
    call: Call,
    *,
    seed: int = 0,
    values: Mapping[str, torch.Tensor] | None = None,
    seconds: float = 10.0,
    judge: Judge | None = None,
) -> Investigation:
    """`values` are its real ones. No new trial starts after `seconds`."""
    made_up = judge or _judge
    real = functools.partial(_judge, seed=0, values=values)
    seeds = () if _NEEDS_ITS_FORWARD.search(call.name) else dict.fromkeys((0, seed, 1))
    found = Judgement(Outcome.INCONCLUSIVE)
    for each in seeds:
        if (found := made_up(call, each)).outcome.failed:
            own = functools.partial(_with_seed, made_up, each)
            has_values = values and real(call).outcome.failed
            workarounds = ways_round.that_work(call, real if has_values else own)
            search = _Search(call, found, own, seconds)
            trigger = search.reduce(sizes=True)
            if each and search.is_same(made_up(search.call, 0)):
                each = 0
            return Investigation(
                search.call, search.judgement, each, True, False, trigger, workarounds
            )
    if not values or not (found := real(call)).outcome.failed:
        return Investigation(call, found)
    search = _Search(call, found, real, seconds)
    trigger = (*search.reduce(sizes=False), "the program's own values")
    workarounds = ways_round.that_work(call, real)
    return Investigation(search.call, search.judgement, 0, False, True, trigger, workarounds)


def _with_seed(judge: Judge, seed: int, call: Call) -> Judgement:
    return judge(call, seed)


def _judge(call: Call, seed: int, values: Mapping[str, torch.Tensor] | None = None) -> Judgement:
    try:
        return judging.judge_call(call, seed=seed, values=values)
    except Exception:  # A changed call may be one that cannot be built.
        return Judgement(Outcome.INCONCLUSIVE)


class _Search:
    """Each pass keeps a simpler call if that fails in the same way. What is left is the trigger."""

    def __init__(
        self, call: Call, judgement: Judgement, judge: ways_round.Judge, seconds: float
    ) -> None:
        self.call, self.judgement = call, judgement
        self._judge = judge
        self._deadline = time.monotonic() + seconds
        self._tried: dict[str, Judgement] = {}

    def reduce(self, *, sizes: bool) -> tuple[str, ...]:
        self._drop_list_items()
        self._drop_gradient()
        self._simplify_flags_and_layouts()
        if sizes:
            self._reduce_sizes()
            self._simplify_flags_and_layouts()
        words = list(_conditions(self.call))
        if sizes and (shapes := _shapes(self.call)):
            is_least = time.monotonic() < self._deadline
            words.append(f"{'smallest' if is_least else 'seen'} with {shapes}")
        return tuple(words)

    def is_same(self, found: Judgement) -> bool:
        if found.outcome is not self.judgement.outcome:
            return False
        if found.outcome is not Outcome.WRONG:
            return _phrase(found) == _phrase(self.judgement)
        if _gross_kinds(found) - _gross_kinds(self.judgement):
            return False
        # A search for the least size would otherwise end where the fault is barely visible.
        return worst_order(found.faults) >= min(worst_order(self.judgement.faults) - 1, -2)

    def _fails(self, call: Call) -> bool:
        key = repr(call)
        if key not in self._tried:
            if time.monotonic() > self._deadline:
                return False
            self._tried[key] = self._judge(call)
        return self.is_same(self._tried[key])

    def _keep(self, call: Call) -> bool:
        if call == self.call or not self._fails(call):
            return False
        self.call, self.judgement = call, self._tried[repr(call)]
        return True

    def _drop_list_items(self) -> None:
        """A foreach or fused operator takes hundreds of tensors, and one is often enough."""
        while (count := _length_of_lists(self.call)) > 1:
            halves = (slice(count // 2), slice(count // 2, None))
            if not any(self._keep(_with_items(self.call, count, each)) for each in halves):
                return

    def _drop_gradient(self) -> None:
        wanted = [name for name, each in self.call.tensors.items() if each.requires_grad]
        if wanted and not self._keep(_differentiating(self.call, [])):
            any(self._keep(_differentiating(self.call, [name])) for name in wanted)

    def _simplify_flags_and_layouts(self) -> None:
        for each in fields(Flags):
            usual = replace(self.call.flags, **{each.name: each.default})  # type: ignore[arg-type]
            self._keep(replace(self.call, flags=usual))
        if _may_be_float32(self.call):
            self._keep(call_changes.retyped(self.call, "float32"))
        if self._keep(call_changes.all_dense(self.call)):
            return
        apart = {name: replace(each, storage=None) for name, each in self.call.tensors.items()}
        self._keep(call_changes.with_layouts(self.call, apart))
        for name, layout in call_changes.layouts(self.call).items():
            for simpler in _simpler(layout) if layout.storage is None else ():
                if self._keep(call_changes.with_layouts(self.call, {name: simpler})):
                    break

    def _reduce_sizes(self) -> None:
        """Equal sizes fall together first, since most of them must stay equal."""
        for is_together in (True, False, True):
            done: list[Axes] = []
            while axes := next((e for e in _groups(self.call, is_together) if e not in done), None):
                done.append(axes)
                resized = functools.partial(_resized, self.call, axes)
                start = {"size": call_changes.size_of(self.call, axes)}
                least = smallest.smallest(start, lambda sizes: self._fails(resized(sizes)))  # noqa: B023
                self._keep(resized(least))


def _gross_kinds(found: Judgement) -> set[FaultKind]:
    """A smaller call can be invalid and not be refused, as where an index is then out of range."""
    return {each.kind for each in found.faults} & {FaultKind.SHAPE, FaultKind.NAN}


def _may_be_float32(call: Call) -> bool:
    """An overload may not check its dtypes, and would read floats as its indices."""
    return "float" in call_changes.main_dtype(call) or not call.is_overload


def _resized(call: Call, axes: Axes, sizes: smallest.Arguments) -> Call:
    return call_changes.resized(call, axes, sizes["size"])


def _groups(call: Call, is_together: bool) -> Iterator[Axes]:
    for name, layout in call.tensors.items():
        for axis, size in enumerate(layout.shape):
            found = [call_changes.anywhere(call, size)]
            if not is_together:
                ends = (axis, axis - len(layout.shape))
                found = [*(call_changes.at(call, each, size) for each in ends), {name: (axis,)}]
            yield from (each for each in found if size > 1 and call_changes.can_resize(call, each))


def _simpler(layout: Layout) -> list[Layout]:
    """Dense, or else with only one of its oddities."""
    order = sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis])
    packed = Layout(tuple(layout.shape[axis] for axis in order), ()).dense()
    strides = tuple(packed.strides[order.index(axis)] for axis in range(len(order)))
    return [
        layout.dense(),
        replace(layout.dense(), offset=layout.offset),
        replace(layout, strides=strides, offset=0),
        replace(layout, offset=0),
    ]


def _length_of_lists(call: Call) -> int:
    first = next(iter(call.arguments.values()), None)
    is_batched = call.name.startswith(("_foreach", "_fused")) and isinstance(first, list)
    return len(first or ()) if is_batched else 0


def _with_items(call: Call, count: int, kept: slice) -> Call:
    arguments = {
        name: value[kept] if isinstance(value, list) and len(value) == count else value
        for name, value in call.arguments.items()
    }
    names = tensor_names(list(arguments.values()))
    return replace(call, arguments=arguments, tensors={name: call.tensors[name] for name in names})


def _differentiating(call: Call, names: list[str]) -> Call:
    tensors = {name: replace(e, requires_grad=name in names) for name, e in call.tensors.items()}
    if names:
        return replace(call, tensors=tensors)
    return replace(call, tensors=tensors, order=0, gradients={})


def _conditions(call: Call) -> Iterator[str]:
    if call.compiled:
        yield "compiled"
    if call.order:
        wanted = [name for name, each in call.tensors.items() if each.requires_grad]
        yield f"the gradient of {' and '.join(wanted)}"
    if (dtype := call_changes.main_dtype(call)) != "float32":
        yield dtype
    for each in fields(Flags):
        if (value := getattr(call.flags, each.name)) != each.default:
            shown = " and ".join(value) if isinstance(value, tuple) else value
            yield _FLAG_WORDS[each.name].format(shown)
    for name, layout in call_changes.layouts(call).items():
        if layout.oddities:
            subject = "the upstream gradient" if name not in call.tensors else name
            yield f"{subject} is {' and '.join(layout.oddities)}"
    if shared := [name for name, each in call.tensors.items() if each.storage is not None]:
        yield f"{' and '.join(shared)} share memory"


def _shapes(call: Call) -> str:
    shapes = [
        f"{name} {'x'.join(map(str, e.shape))}" for name, e in call.tensors.items() if e.shape
    ]
    return ", ".join(shapes[:_MOST_SHAPES_NAMED])


def _phrase(found: Judgement) -> str:
    return re.sub(r"[-\d\[\], ]*\d[\]\d]*", "", (found.error or "").partition("\n")[0])
