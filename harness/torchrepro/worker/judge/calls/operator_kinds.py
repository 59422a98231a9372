"""What kind of error each of torch's operators may make, and a call of one by argument names."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch

from torchrepro.worker.judge.compare import precision


class Kind(Enum):
    VIEW = auto()
    """It changes no values."""
    CONSTANT = auto()
    """It makes a tensor without reading one."""
    RANDOM = auto()
    CAST = auto()
    MOVE = auto()
    """Each element of its result is an element of an argument, or a constant."""
    BASIC = auto()
    """Arithmetic, which is correctly rounded."""
    FUNCTION = auto()
    """A function that is good to a few units in the last place of its result, however small."""
    PRODUCT = auto()
    """Sums of terms, good to a few roundings of those terms."""
    GENERAL = auto()
    """Any other operator. Its result may also be off by a few roundings of its typical size."""


_NAMES = {
    Kind.VIEW: """_unsafe_view _reshape_alias unsafe_split unsafe_split_with_sizes unsafe_chunk
        lift_fresh lift detach alias resize resize_as set squeeze unsqueeze t transpose as_strided
        record_stream is_same_size is_pinned is_set_to _has_same_storage_numel sym_size sym_stride
        sym_numel sym_storage_offset size stride numel dim storage_offset is_contiguous""",
    Kind.CONSTANT: """empty empty_like empty_strided empty_permuted new_empty new_empty_strided
        zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full eye scalar_tensor
        _efficientzerotensor _new_zeros_with_same_feature_meta""",
    Kind.CAST: "_to_copy copy",
    Kind.MOVE: """clone cat stack repeat flip roll rot90 index _unsafe_index index_select gather
        take embedding masked_select masked_fill masked_scatter index_fill index_copy fill zero
        where tril triu diag diag_embed diagonal_backward select_backward slice_backward
        select_scatter slice_scatter diagonal_scatter constant_pad_nd im2col pixel_shuffle
        pixel_unshuffle channel_shuffle reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d upsample_nearest1d upsample_nearest2d
        upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d max_unpool2d max_unpool3d neg relu threshold threshold_backward
        hardtanh hardtanh_backward hardshrink hardshrink_backward softshrink_backward clamp
        clamp_min clamp_max maximum minimum fmax fmin max min amax amin aminmax argmax argmin topk
        sort kthvalue median nanmedian mode cummax cummin max_pool2d_with_indices
        max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d nan_to_num copysign complex
        conj_physical _conj_physical lift_fresh_copy _pin_memory _pack_padded_sequence floor ceil
        trunc sign heaviside eq ne gt ge lt le isnan isinf signbit any all nonzero equal
        _local_scalar_dense _unique2 unique_dim unique_consecutive bucketize searchsorted""",
    Kind.BASIC: """add sub rsub mul div addcmul addcdiv lerp reciprocal sqrt abs sgn round frac
        remainder fmod floor_divide leaky_relu leaky_relu_backward native_dropout_backward""",
    Kind.FUNCTION: """exp exp2 expm1 log log2 log10 log1p pow rsqrt sin cos tan sinh cosh tanh asin
        acos atan atan2 asinh acosh atanh sigmoid silu erf erfc erfinv hypot xlogy""",
    Kind.PRODUCT: """mm bmm addmm baddbmm addbmm mv addmv dot vdot addr sum nansum mean cumsum trace
        _softmax _safe_softmax index_add index_put _index_put_impl scatter scatter_add put
        embedding_dense_backward nll_loss_forward nll_loss_backward nll_loss2d_forward
        nll_loss2d_backward linalg_vector_norm norm""",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_RANDOM = re.compile(r"rand(n|int|perm)?(_like)?$|native_dropout$")
_MOST_TERMS = 1 << 18
"""A sound kernel splits a longer sum, so that its error grows no further."""
MATRIX_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "addbmm")


@dataclass(frozen=True)
class Operator:
    function: Any
    name: str
    """Without what marks an in-place or a foreach form."""
    kind: Kind
    parameters: tuple[str, ...]
    written: tuple[str, ...]
    is_foreach: bool


@functools.cache
def describe(function: Any) -> Operator:
    schema = function._schema
    full = schema.name.rpartition("::")[2]
    name = full.removeprefix("_foreach_").rstrip("_")
    parameters = tuple(each.name for each in schema.arguments)
    written = tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    is_view = not written and any(each.alias_info for each in schema.returns)
    if is_view or schema.name.startswith(("profiler::", "prim::")):
        kind = Kind.VIEW
    elif "generator" in parameters or _RANDOM.match(name):
        kind = Kind.RANDOM
    else:
        kind = _KINDS.get(name, Kind.GENERAL)
    return Operator(function, name, kind, parameters, written, full.startswith("_foreach_"))


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors of arguments or a result, however they are nested."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return [tensor for each in value for tensor in tensors_in(each)]
    return []


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        changed = [map_tensors(change, each) for each in value]
        return changed if isinstance(value, list) else tuple(changed)
    return change(value) if isinstance(value, torch.Tensor) else value


def with_tensors(value: Any, tensors: Iterable[torch.Tensor]) -> Any:
    """`value` with its tensors replaced by `tensors`, in order."""
    supply = iter(tensors)
    return map_tensors(lambda _: next(supply), value)


@dataclass(frozen=True)
class Invocation:
    """An operator with live arguments, as a dispatch mode meets it."""

    operator: Operator
    arguments: dict[str, Any]
    positional: int

    @classmethod
    def bind(cls, function: Any, args: Any, kwargs: Any) -> Invocation:
        operator = describe(function)
        return cls(operator, {**dict(zip(operator.parameters, args)), **(kwargs or {})}, len(args))

    def run(self, function: Any = None) -> Any:
        items = list(self.arguments.items())
        leading = (value for _, value in items[: self.positional])
        return (function or self.operator.function)(*leading, **dict(items[self.positional :]))

    def given(self, name: str) -> Any:
        """An argument, or its default if it was left out. None if the operator has no such one."""
        if name in self.arguments:
            return self.arguments[name]
        schema = self.operator.function._schema
        return next((each.default_value for each in schema.arguments if each.name == name), None)

    def changed(self, changes: dict[str, Any]) -> Invocation:
        return replace(self, arguments={**self.arguments, **changes})

    def mapped(self, change: Callable[[torch.Tensor], Any]) -> Invocation:
        return replace(
            self, arguments={k: map_tensors(change, v) for k, v in self.arguments.items()}
        )

    @property
    def name(self) -> str:
        return self.operator.name

    @property
    def kind(self) -> Kind:
        if self.name == "rrelu_with_noise" and not self.arguments.get("training"):
            return Kind.BASIC
        is_stored = self.name in ("index_put", "_index_put_impl", "scatter", "put")
        if is_stored and not (self.arguments.get("accumulate") or self.arguments.get("reduce")):
            return Kind.MOVE
        return self.operator.kind

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in(list(self.arguments.values()))

    @property
    def floats(self) -> list[torch.Tensor]:
        return [each for each in self.tensors if precision.is_float(each.dtype)]

    @property
    def written_names(self) -> tuple[str, ...]:
        is_batch_norm = self.name in ("native_batch_norm", "cudnn_batch_norm")
        if self.name == "batch_norm_update_stats" or (is_batch_norm and self.arguments["training"]):
            return (*self.operator.written, "running_mean", "running_var")  # Not in its schema.
        return self.operator.written

    @property
    def written(self) -> list[torch.Tensor]:
        return tensors_in([self.arguments.get(name) for name in self.written_names])

    def terms(self, results: list[torch.Tensor]) -> float:
        """About how many terms are summed for one element of a result."""
        sizes = [each.numel() for each in results if each.numel()] or [1]
        if self.name in MATRIX_PRODUCTS:
            return self.tensors[-1].shape[-2]
        if self.name.startswith("convolution"):
            return min(self.multiplications(results) / min(sizes[:2]), _MOST_TERMS)
        if "upsample" in self.name or "grid_sampler" in self.name:
            # A position is rounded too, which costs as many roundings as the axis is long.
            return (2 * max(max(e.shape[2:], default=1) for e in (*self.tensors, *results))) ** 2
        if "softmax" in self.name or self.name.startswith(("cum", "logcum")):
            first = self.tensors[0]
            return first.shape[self.arguments["dim"]] if first.dim() else 1
        largest = max((each.numel() for each in self.tensors), default=1)
        return min(largest if self.operator.is_foreach else largest / min(sizes), _MOST_TERMS)

    def multiplications(self, results: list[torch.Tensor]) -> int:
        """How many a matrix product or a convolution makes; 0 for any other operator."""
        if self.name in MATRIX_PRODUCTS:
            return results[0].numel() * self.tensors[-1].shape[-2]
        if self.name not in ("convolution", "convolution_backward"):
            return 0
        given = self.arguments
        output = given["grad_output"] if "grad_output" in given else results[0]
        positions: int = (given["input"] if given["transposed"] else output).numel()
        return positions * math.prod(given["weight"].shape[1:])
