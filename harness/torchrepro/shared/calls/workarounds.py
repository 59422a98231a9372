"""The changes that a user could make to a faulty call, and that should leave its result as it is.

`check` and `fuzz` make them to a call's description, here. `shrink` makes them to a case's calls
as those run, in `worker/observers/changed_calls.py`.
"""

from __future__ import annotations

from dataclasses import replace
from enum import Enum

from torchrepro.shared.calls import call_changes
from torchrepro.shared.calls.description import Call
from torchrepro.shared.operators import formats
from torchrepro.shared.operators.traits import Family


class Workaround(Enum):
    """The cheapest first. Each has a name for a table, and advice that can stand alone."""

    UNCOMPILED = "no torch.compile", "leave these lines uncompiled"
    CONTIGUOUS = "contiguous inputs", "contiguous copies of its inputs"
    FLOAT32 = "float32", "float32 for this call"
    MATH_ATTENTION = "math attention", "the math kernel, by sdpa_kernel(SDPBackend.MATH)"
    ONEDNN_OFF = "oneDNN off", "torch.backends.mkldnn.flags(enabled=False)"
    ONEDNN_ON = "oneDNN on", "torch.backends.mkldnn.flags(enabled=True)"
    BENCHMARK_OFF = "benchmark off", "torch.backends.cudnn.benchmark = False"
    CUDNN_OFF = "cuDNN off", "torch.backends.cudnn.flags(enabled=False)"
    CUDNN_ON = "cuDNN on", "torch.backends.cudnn.flags(enabled=True)"
    BENCHMARK_ON = "benchmark on", "torch.backends.cudnn.benchmark = True"
    CHANNELS_LAST = "channels_last inputs", "channels_last copies of its inputs"
    TWO_PARTS = "the batch in 2 parts", "the batch in 2 parts"
    SIXTEEN_PARTS = "the batch in 16 parts", "the batch in 16 parts"
    FLOAT64 = "float64", "float64 for this call"
    CPU = "the CPU", "the CPU for this call"

    @property
    def title(self) -> str:
        return self.value[0]

    def advice(self, call: Call) -> str:
        has_gradient = any(each.oddities for each in call.gradients.values())
        also = " and upstream gradient" if self is Workaround.CONTIGUOUS and has_gradient else ""
        return self.value[1] + also


FLAGS = {
    Workaround.ONEDNN_OFF: {"onednn": False},
    Workaround.ONEDNN_ON: {"onednn": True},
    Workaround.BENCHMARK_OFF: {"benchmark": False},
    Workaround.CUDNN_OFF: {"cudnn": False},
    Workaround.CUDNN_ON: {"cudnn": True},
    Workaround.BENCHMARK_ON: {"benchmark": True},
}
PARTS = {Workaround.TWO_PARTS: 2, Workaround.SIXTEEN_PARTS: 16}
WIDENINGS = {
    Workaround.FLOAT32: (formats.HALVES, "float32"),
    Workaround.FLOAT64: (frozenset(["float32"]), "float64"),
}
"""The dtypes that each is for, and the one that it computes in."""


def applied(workaround: Workaround, call: Call) -> Call:
    """The call itself, if the workaround does not fit it."""
    if call.compiled or workaround is Workaround.UNCOMPILED:
        return replace(call, compiled=call.compiled and workaround is not Workaround.UNCOMPILED)
    layouts = call_changes.layouts(call)
    if workaround in FLAGS:
        changed = replace(call, flags=replace(call.flags, **FLAGS[workaround]))  # type: ignore[arg-type]
        return changed if changed.mode != call.mode else call
    if workaround in PARTS:
        return _one_part(call, PARTS[workaround])
    if workaround in WIDENINGS and call_changes.working_dtype(call) in WIDENINGS[workaround][0]:
        plain = replace(call, flags=replace(call.flags, autocast=None))
        return call_changes.retyped(plain, WIDENINGS[workaround][1])
    if workaround is Workaround.CONTIGUOUS and any(each.oddities for each in layouts.values()):
        return call_changes.all_dense(call)
    if workaround is Workaround.CHANNELS_LAST and call.axes and call.axes.has_channels:
        last = {name: each.dense(channels_last=True) for name, each in layouts.items()}
        is_image = len(next(iter(layouts.values())).shape) in (4, 5)
        return call_changes.with_layouts(call, last) if is_image else call
    if workaround is Workaround.MATH_ATTENTION and call.traits.family is Family.ATTENTION:
        only_math = replace(call.flags, attention_off=("cudnn", "flash", "mem_efficient"))
        return replace(call, flags=only_math)
    if workaround is Workaround.CPU:
        moved = {name: replace(each, device="cpu") for name, each in layouts.items()}
        return replace(call_changes.with_layouts(call, moved), device="cpu")
    return call


def _one_part(call: Call, parts: int) -> Call:
    named, layouts = call.axes, call_changes.layouts(call)
    if not (named and named.batch_in_results):
        return call
    axes = {
        name: named.batch_in(name.rstrip("01"), len(each.shape))
        for name, each in call.tensors.items()
    }
    for place, axis in enumerate(named.batch_in_results):
        axes[f"{call_changes.GRADIENT}{place}"] = axis
    sizes = {k: layouts[k].shape[v] for k, v in axes.items() if k in layouts and v is not None}
    size = sizes.get(next(iter(call.tensors)), 0)
    batch = {name: (axes[name] or 0,) for name in sizes if sizes[name] == size}
    if size <= parts // 2 or not call_changes.can_resize(call, batch):
        return call
    return call_changes.resized(call, batch, -(-size // parts))
