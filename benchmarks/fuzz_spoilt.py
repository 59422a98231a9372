"""Twenty of torch's kernels, each made wrong for one layout or one size alone.

`spoil` replaces them through `torch.library`, in every dtype, so float64 shares each fault.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Spoilt:
    kernel: str
    operator: str
    """A public operator that reaches it, which `--op` is given."""
    words: str
    when: Callable[[Any], bool]
    argument: int = 0
    """The place of the tensor that `when` looks at."""

    def is_met(self, _: Any, *arguments: Any) -> bool:
        return self.when(arguments[self.argument])


def _channels_last(x: Any) -> bool:
    return x.dim() == 4 and x.stride(1) == 1 and not x.is_contiguous()


def _expanded(x: Any) -> bool:
    return any(size > 1 and not stride for size, stride in zip(x.shape, x.stride(), strict=True))


def _transposed(x: Any) -> bool:
    return x.dim() > 1 and not x.is_contiguous() and x.mT.is_contiguous()


def _sliced(x: Any) -> bool:
    return x.dim() > 0 and x.size(-1) > 1 and min(x.stride()) > 1


def _padded_rows(x: Any) -> bool:
    return x.dim() > 1 and min(x.shape[-2:]) > 1 and x.stride(-1) == 1 and x.stride(-2) > x.size(-1)


def _odd_offset(x: Any) -> bool:
    return x.storage_offset() % 2 == 1


def _odd_unit_stride(x: Any) -> bool:
    return x.dim() > 1 and x.is_contiguous() and x.size(0) == 1 and x.stride(0) != x.numel()


def _size(axis: int, size: int) -> Callable[[Any], bool]:
    return lambda x: x.dim() > max(axis, -axis - 1) and x.size(axis) == size


KERNELS = (
    Spoilt("avg_pool2d", "avg_pool2d", "channels-last", _channels_last),
    Spoilt("upsample_nearest2d", "interpolate", "an odd offset", _odd_offset),
    Spoilt("cumsum", "cumsum", "transposed", _transposed),
    Spoilt("bmm", "bmm", "an expanded factor", _expanded, 1),
    Spoilt("erfinv", "erfinv", "sliced", _sliced),
    Spoilt("tril", "tril", "padded rows", _padded_rows),
    Spoilt("reflection_pad2d", "pad", "an odd stride of a batch of 1", _odd_unit_stride),
    Spoilt("gelu_backward", "gelu", "an expanded gradient", _expanded),
    Spoilt("avg_pool3d_backward", "avg_pool3d", "a sliced gradient", _sliced),
    Spoilt("hardswish", "hardswish", "an odd offset", _odd_offset),
    Spoilt("_prelu_kernel", "prelu", "sliced", _sliced),
    Spoilt("logaddexp.out", "logaddexp", "a transposed out", _transposed, -1),
    Spoilt("softplus", "softplus", "a last axis of 17", _size(-1, 17)),
    Spoilt("atan2", "atan2", "a last axis of 33", _size(-1, 33)),
    Spoilt("_log_softmax", "log_softmax", "a first axis of 15", _size(0, 15)),
    Spoilt("native_layer_norm", "layer_norm", "a last axis of 65", _size(-1, 65)),
    Spoilt("addmv", "addmv", "31 rows", _size(0, 31), 1),
    Spoilt(
        "_adaptive_avg_pool2d",
        "adaptive_avg_pool2d",
        "9 channels",
        _size(1, 9),
    ),
    Spoilt("grid_sampler_2d", "grid_sample", "a batch of 1", _size(0, 1)),
    Spoilt("mish", "mish", "a first axis of 65,535", _size(0, 65535)),
)


def spoil(device: str, chosen: Collection[str] = ()) -> None:
    """For the rest of this process."""
    import spoiling

    change = spoiling.last_element(lambda value, _: 1.5 * value + 1)
    for each in KERNELS:
        if not chosen or each.kernel in chosen:
            spoiling.spoil(each.kernel, change, device, when=each.is_met, hidden=False)
