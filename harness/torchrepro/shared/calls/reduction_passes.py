"""The passes that make a faulty call simpler, and the words for what is left: its trigger."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import fields, replace

from torchrepro.shared import reduce
from torchrepro.shared.calls import call_changes
from torchrepro.shared.calls.call_changes import Axes
from torchrepro.shared.calls.description import Call, Flags, Layout, tensor_names
from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.operators import formats

CallReducer = reduce.Reducer[Call, Judgement]
ReductionPass = Callable[[CallReducer], None]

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


def drop_list_items(reducer: CallReducer) -> None:
    """A foreach or fused operator takes hundreds of tensors, and one is often enough."""
    reducer.keep_while(_halves)


def drop_gradients(reducer: CallReducer) -> None:
    call = reducer.best
    if wanted := [name for name, each in call.tensors.items() if each.requires_grad]:
        reducer.keep_first(_differentiating(call, each) for each in [[], *([n] for n in wanted)])


def reset_flags(reducer: CallReducer) -> None:
    for each in fields(Flags):
        usual = replace(reducer.best.flags, **{each.name: each.default})  # type: ignore[arg-type]
        reducer.keep(replace(reducer.best, flags=usual))


def use_float32(reducer: CallReducer) -> None:
    call = reducer.best
    # An overload may not check its dtypes, and would read floats as its indices.
    if call_changes.main_dtype(call) in formats.FORMATS or not call.is_overload:
        reducer.keep(call_changes.retyped(call, "float32"))


def simplify_layouts(reducer: CallReducer) -> None:
    if reducer.keep(call_changes.all_dense(reducer.best)):
        return
    apart = {name: replace(each, storage=None) for name, each in reducer.best.tensors.items()}
    reducer.keep(call_changes.with_layouts(reducer.best, apart))
    for name, layout in call_changes.layouts(reducer.best).items():
        simpler = _simpler(layout) if layout.storage is None else []
        reducer.keep_first(call_changes.with_layouts(reducer.best, {name: e}) for e in simpler)


def reduce_sizes(reducer: CallReducer) -> None:
    """Equal sizes fall together first, since most of them must stay equal."""
    for is_together in (True, False, True):
        done: list[Axes] = []
        while axes := next((e for e in _groups(reducer.best, is_together) if e not in done), None):
            done.append(axes)
            _reduce_size(reducer, axes)


_PLAINER = (reset_flags, use_float32, simplify_layouts)
KEEPING_SIZES: tuple[ReductionPass, ...] = (drop_list_items, drop_gradients, *_PLAINER)
ALL: tuple[ReductionPass, ...] = (*KEEPING_SIZES, reduce_sizes, *_PLAINER)


def conditions(call: Call) -> Iterator[str]:
    """Each way in which it differs from a plain call."""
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


def shapes(call: Call) -> str:
    named = [f"{name} {'x'.join(map(str, e.shape))}" for name, e in call.tensors.items() if e.shape]
    return ", ".join(named[:_MOST_SHAPES_NAMED])


def _reduce_size(reducer: CallReducer, axes: Axes) -> None:
    def resized(sizes: reduce.Arguments) -> Call:
        return call_changes.resized(reducer.best, axes, sizes["size"])

    start = {"size": call_changes.size_of(reducer.best, axes)}
    reducer.keep(resized(reduce.smallest(start, lambda sizes: reducer.fails(resized(sizes)))))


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


def _halves(call: Call) -> Iterator[Call]:
    first = next(iter(call.arguments.values()), None)
    count = len(first) if call.takes_lists and isinstance(first, list) else 0
    for kept in (slice(count // 2), slice(count // 2, None)) if count > 1 else ():
        arguments = {
            name: value[kept] if isinstance(value, list) and len(value) == count else value
            for name, value in call.arguments.items()
        }
        tensors = {name: call.tensors[name] for name in tensor_names(list(arguments.values()))}
        yield replace(call, arguments=arguments, tensors=tensors)


def _differentiating(call: Call, names: list[str]) -> Call:
    tensors = {name: replace(e, requires_grad=name in names) for name, e in call.tensors.items()}
    if names:
        return replace(call, tensors=tensors)
    return replace(call, tensors=tensors, order=0, gradients={})
