"""A tensor's strides as code in terms of its sizes, so that its layout survives shrinking."""

import dataclasses
from collections.abc import Callable, Sequence

from torchrepro.shared.calls.description import Layout
from torchrepro.shared.calls.expressions import tupled

HELPER = '''\
def strided(values, strides, offset=0):
    """The same values, laid out with these strides, and with NaN round them."""
    span = offset + 1 + sum(max(size - 1, 0) * each for size, each in zip(values.shape, strides))
    filling = torch.nan if values.is_floating_point() else 0
    view = values.new_full((span + 256,), filling).as_strided(values.shape, strides, offset)
    return view.copy_(values.detach()).requires_grad_(values.requires_grad)
'''
# A slice of a whole data set would need all that lies before it. Its alignment is kept.
_LONGEST_OFFSET = 1 << 24


def laid_out(
    layout: Layout,
    sizes: Sequence[str],
    values: Callable[[Sequence[str]], str],
    *,
    are_saved: bool = False,
) -> str:
    """Code for a tensor with this layout. `values` gives code for a contiguous one of any size."""
    axes = range(len(sizes))
    repeated = [axis for axis in axes if layout.strides[axis] == 0 and layout.shape[axis] > 1]
    if repeated:
        shape = tuple(1 if axis in repeated else layout.shape[axis] for axis in axes)
        once = ["1" if axis in repeated else sizes[axis] for axis in axes]
        packed = Layout(shape, ()).dense_strides() or ()
        kept = tuple(packed[axis] if axis in repeated else layout.strides[axis] for axis in axes)
        base = dataclasses.replace(layout, shape=shape, strides=kept)
        if not any(layout.strides) and not layout.offset:
            return f"{values(once)}.as_strided({tupled(sizes)}, {tupled(layout.strides)})"
        return f"{laid_out(base, once, values, are_saved=are_saved)}.expand({', '.join(sizes)})"
    offset = layout.offset % _LONGEST_OFFSET
    if not offset and layout.strides == layout.dense_strides():
        return values(sizes)
    if not offset and layout.strides == layout.dense_strides(channels_last=True):
        name = "channels_last" if len(sizes) == 4 else "channels_last_3d"
        return f"{values(sizes)}.to(memory_format=torch.{name})"
    strides = _formulas(layout, sizes) or ([*map(str, layout.strides)] if are_saved else None)
    if strides is None:  # Elements overlap, as after unfold, so random ones cannot be copied in.
        steps = [f"{size} * {each}" for size, each in zip(sizes, layout.strides, strict=True)]
        flat = values([" + ".join([*steps, str(offset)])])
        return f"{flat}.as_strided({tupled(sizes)}, {tupled(layout.strides)}, {offset})"
    return f"strided({values(sizes)}, {tupled(strides)}{f', {offset}' if offset else ''})"


def _formulas(layout: Layout, sizes: Sequence[str]) -> list[str] | None:
    """From the inside out, each stride is a multiple of what lies within, or that padded."""
    formulas = [str(each) for each in layout.strides]
    known = {1: "1"}
    extent, factors = 1, list[str]()
    long_axes = [axis for axis, size in enumerate(layout.shape) if size > 1]
    for axis in sorted(long_axes, key=lambda each: layout.strides[each]):
        stride = layout.strides[axis]
        if stride < extent:
            return None
        if stride % extent:
            factors = [f"({' * '.join(factors)} + {stride - extent})"]
        elif stride > extent:
            factors = [str(stride // extent), *factors]
        formulas[axis] = known[stride] = " * ".join(factors) or "1"
        extent, factors = stride * layout.shape[axis], [*factors, sizes[axis]]
        known[extent] = " * ".join(factors)
    for axis, stride in enumerate(layout.strides):
        if axis not in long_axes:
            formulas[axis] = known.get(stride, formulas[axis])
    return formulas
