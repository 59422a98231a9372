"""The one description of a call: its operator, layouts, arguments and flags."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Optional

from torchrepro.shared.operators import formats, named_axes, names
from torchrepro.shared.operators.table import traits_of
from torchrepro.shared.operators.traits import Family, Traits

ALIGNMENT = 16
"""The bytes that a vector load needs an address to be a multiple of."""
_IN_PLACE = re.compile(r".*[^_]_$|__(setitem|i(add|sub|mul|truediv|pow|mod))__$")


class Spot(Enum):
    """Each value is the rest of a sentence about the tensor."""

    ELEMENT = "holds {:.2g}"
    STEPS = "holds only multiples of {:.2g}"
    ROW = "has a wholly masked row"
    START = "masks the first half of each row"


@dataclass(frozen=True)
class Pattern:
    spot: Spot
    value: str
    """A number as text, since JSON holds no NaN."""


@dataclass(frozen=True)
class Values:
    """What a tensor's made-up values should be. Both ends belong to the range."""

    low: float = 0.0
    high: float = 0.0
    items: tuple[Any, ...] = ()
    """The very values in row-major order, repeated to fill the shape. Complex ones take two."""
    had_non_finite: bool = False
    """Whether the real values held NaN or Inf, which the range leaves out."""
    seen: tuple[Pattern, ...] = ()
    """Those that the real values had."""
    pattern: Optional[Pattern] = None
    """The one that made-up values are given."""
    is_extreme: bool = False
    """Whether `fuzz` chose them in place of ordinary ones."""


@dataclass(frozen=True)
class Layout:
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    dtype: str = "float32"
    device: str = "cpu"
    requires_grad: bool = False
    storage: Optional[int] = None
    """Tensors of one call that have the same number share their memory."""
    values: Optional[Values] = None

    @property
    def span(self) -> int:
        """The number of elements from its first in memory to its last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        return last + 1 if self.count else 0

    @property
    def is_dense(self) -> bool:
        """Whether it is laid out as a new tensor is."""
        return not self.offset and self.strides == self.dense_strides()

    def dense(self, *, channels_last: bool = False) -> Layout:
        strides = self.dense_strides(channels_last=channels_last) or self.dense_strides()
        return replace(self, strides=strides or (), offset=0, storage=None)

    @property
    def for_a_kernel(self) -> tuple[Any, ...]:
        """All that a kernel can tell of it. Of an offset, only the alignment counts."""
        return self.shape, self.strides, self.offset_bytes % ALIGNMENT, self.dtype

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def offset_bytes(self) -> int:
        return self.offset * formats.itemsize(self.dtype)

    @property
    def is_aligned(self) -> bool:
        return self.offset_bytes % ALIGNMENT == 0

    @property
    def is_float(self) -> bool:
        return formats.is_float(self.dtype)

    def dense_strides(self, *, channels_last: bool = False) -> tuple[int, ...] | None:
        """The strides of a new tensor of this shape. Only 4 or 5 axes can be channels-last."""
        axes = list(range(len(self.shape)))
        if channels_last and len(axes) not in (4, 5):
            return None
        order = [0, *axes[2:], 1] if channels_last else axes
        sizes = [max(self.shape[axis], 1) for axis in order]
        return tuple(math.prod(sizes[order.index(axis) + 1 :]) for axis in axes)

    @property
    def is_expanded(self) -> bool:
        return any(size > 1 and not stride for size, stride in zip(self.shape, self.strides))

    @property
    def oddities(self) -> tuple[str, ...]:
        """How it differs from a new tensor, each as the rest of "the tensor is"."""
        found = ["expanded"] if self.is_expanded else []
        kept = [(n, s) for n, s in zip(self.shape, self.strides) if n > 1 and s]
        strides = [stride for _, stride in kept]
        if self.span > math.prod(size for size, _ in kept):
            found.append("sliced")
        if strides != sorted(strides, reverse=True):
            found.append("channels_last" if self.is_contiguous(channels_last=True) else "permuted")
        if not found and self.count and self.strides != self.dense_strides():
            is_last = self.strides == self.dense_strides(channels_last=True)
            found.append("channels_last" if is_last else "oddly strided in an axis of size 1")
        return tuple(found if self.is_aligned else [*found, "misaligned"])

    def reshaped(self, shape: tuple[int, ...]) -> Layout:
        """With its axes in the same order, and the same gaps between its rows."""
        changed = replace(self, shape=shape)
        is_last = not self.is_contiguous() and self.is_contiguous(channels_last=True)
        if any(old <= 1 < new for old, new in zip(self.shape, shape)):
            return replace(changed, strides=changed.dense_strides(channels_last=is_last) or ())
        if self.strides == self.dense_strides():
            return replace(changed, strides=changed.dense_strides() or ())
        known, old_extent, extent = {0: 0, 1: 1}, 1, 1
        for axis in sorted(range(len(shape)), key=self.strides.__getitem__):
            stride = self.strides[axis]
            if stride and self.shape[axis] > 1:
                times, rest = divmod(stride, old_extent)
                known[stride] = max(extent + stride - old_extent, 1) if rest else extent * times
                old_extent, extent = stride * self.shape[axis], known[stride] * max(shape[axis], 1)
                known[old_extent] = extent
        return replace(changed, strides=tuple(known.get(each, each) for each in self.strides))

    def is_contiguous(self, *, channels_last: bool = False) -> bool:
        """As torch judges it, which ignores the stride of an axis of size 1."""
        dense = self.dense_strides(channels_last=channels_last)
        return dense is not None and all(
            size == 1 or self.strides[axis] == dense[axis] for axis, size in enumerate(self.shape)
        )


@dataclass(frozen=True)
class Flags:
    grad: bool = True
    autocast: Optional[str] = None
    deterministic_algorithms: bool = False
    attention_off: tuple[str, ...] = ()
    onednn: bool = True
    cudnn: bool = True
    benchmark: bool = False
    deterministic: bool = False
    tf32: bool = True
    matmul_tf32: bool = False


@dataclass(frozen=True)
class CustomKernel:
    """How a kernel that is not torch's is judged, in the terms of `kernel_fault`."""

    fresh: Optional[tuple[str, ...]] = None
    intact: tuple[str, ...] = ()
    reference: Optional[str] = None
    """The name of a function in the call's source."""
    is_interpreted: bool = False
    """Whether it ran in Triton's interpreter."""


@dataclass(frozen=True)
class Call:
    operator: str
    """An overload such as `aten.add_.Tensor`, a path such as `torch.cumsum`, or `source`'s name."""
    device: str
    tensors: Mapping[str, Layout]
    arguments: Mapping[str, Any]
    """Plain values, in order. Any other is a table of one entry, as `{"tensor": "weight"}`."""
    flags: Flags = Flags()
    outputs: tuple[Layout, ...] = ()
    gradients: Mapping[str, Layout] = field(default_factory=dict)
    """What backward was given for each output, by its position."""
    order: int = 0
    """The highest derivative taken."""
    positional: int = 0
    """How many of the arguments are passed by position."""
    compiled: bool = False
    source: Optional[str] = None
    """The text of a function to call in place of an operator. It may use `torch`, `nn` and `F`."""
    reference: Optional[str] = None
    """The text of a function that gives the right results for the same arguments."""
    returns_one: bool = False
    """Whether its result is known to be a single tensor."""
    specified: Optional[tuple[int, ...]] = None
    """The positions of its results that have a defined value, unless all of them do."""
    kernel: Optional[CustomKernel] = None
    """If `source` calls a custom kernel."""

    @property
    def is_overload(self) -> bool:
        return "." in self.operator and not self.operator.startswith("torch.")

    @property
    def name(self) -> str:
        return self.operator.split(".")[1 if self.is_overload else -1]

    @property
    def traits(self) -> Traits:
        return traits_of(self.operator)

    @property
    def takes_lists(self) -> bool:
        """Whether it does the same to each item of some lists of tensors."""
        return self.name.startswith(names.FOREACH) or self.traits.family is Family.OPTIMIZER

    @property
    def form(self) -> named_axes.FunctionForm | None:
        """If it is one of the public functions whose axes have names."""
        return None if self.is_overload or self.source else named_axes.FORMS.get(self.name)

    @property
    def axes(self) -> named_axes.NamedAxes | None:
        given = {k: self._with_layouts(v) for k, v in self.arguments.items()}
        return named_axes.axes_of(self.name, given) if self.form else None

    def _with_layouts(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._with_layouts(each) for each in value]
        is_tensor = isinstance(value, Mapping) and "tensor" in value
        return self.tensors[value["tensor"]] if is_tensor else value

    @property
    def identity(self) -> str:
        """Equal for calls that a kernel cannot tell apart, but by their values."""
        layouts = [
            (name, *e.for_a_kernel, e.requires_grad)
            for name, e in (*self.tensors.items(), *self.gradients.items())
        ]
        shared = [each.storage for each in self.tensors.values()]
        how = (self.flags, self.order, self.compiled, self.source)
        arguments = _without_floats(list(self.arguments.values()))
        return repr((self.operator, self.device, layouts, shared, arguments, how))

    @property
    def is_in_place(self) -> bool:
        return is_in_place(self.name, self.arguments)

    @property
    def written(self) -> list[str]:
        """The tensors that it may write to."""
        if self.source or (self.is_in_place and self.traits.updates_its_state):
            return [name for name, each in self.tensors.items() if not each.requires_grad]
        return [
            name
            for at, (parameter, value) in enumerate(self.arguments.items())
            for name in tensor_names(value)
            if (self.is_in_place and not at)
            or (self.is_overload and at >= self.positional)
            or parameter in ("out", "running_mean", "running_var")
        ]

    def with_tensor(self, name: str, layout: Layout) -> Call:
        return replace(self, tensors={**self.tensors, name: layout})

    @property
    def mode(self) -> str:
        """The mode whose backend flags the call was made under."""
        if self.compiled:
            return f"{self.device}-compile"
        if self.device == "cpu":
            return "cpu-onednn" if self.flags.onednn else "cpu-native"
        if not self.flags.cudnn:
            return "cuda-native"
        return "cuda-cudnn-benchmark" if self.flags.benchmark else "cuda-cudnn-default"


def is_in_place(name: str, arguments: Mapping[str, Any]) -> bool:
    """Whether one of torch's functions changes its first argument."""
    return bool(_IN_PLACE.match(name) or arguments.get("inplace"))


def _without_floats(value: Any) -> Any:
    """A learning rate or a bias correction is new in each step. Only 0 and 1 choose a path."""
    if isinstance(value, (list, tuple)):
        return [_without_floats(each) for each in value]
    return "number" if isinstance(value, float) and value not in (0, 1) else value


def tensor_names(value: Any) -> list[str]:
    """Of the tensors in one of a call's arguments."""
    if isinstance(value, Mapping):
        return [value["tensor"]] if "tensor" in value else tensor_names(list(value.values()))
    if isinstance(value, (list, tuple)):
        return [name for each in value for name in tensor_names(each)]
    return []


@dataclass(frozen=True)
class CaseInput:
    """What `make` gave at one place in a case's source. A module is known by its first weight."""

    place: str
    layout: Layout
