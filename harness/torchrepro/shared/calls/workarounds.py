"""The changes to a faulty call that a user could make."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torchrepro.shared.calls import call_changes
from torchrepro.shared.calls.description import Call


def for_call(call: Call) -> Iterator[tuple[str, Call]]:
    return ((words, changed) for words, changed in _changes(call) if changed != call)


def _changes(call: Call) -> Iterator[tuple[str, Call]]:
    flags = call.flags
    if call.compiled:
        yield "leave these lines uncompiled", replace(call, compiled=False)
        return
    if any(each.oddities for each in call_changes.layouts(call).values()):
        has_gradient = any(each.oddities for each in call.gradients.values())
        what = "its inputs and upstream gradient" if has_gradient else "its inputs"
        yield f"contiguous copies of {what}", call_changes.all_dense(call)
    dtype = call_changes.working_dtype(call)
    plain = replace(call, flags=replace(flags, autocast=None))
    if dtype in ("float16", "bfloat16"):
        yield "float32 for this call", call_changes.retyped(plain, "float32")
    if "attention" in call.name:
        only_math = replace(flags, attention_off=("cudnn", "flash", "mem_efficient"))
        yield "the math kernel, by sdpa_kernel(SDPBackend.MATH)", replace(call, flags=only_math)
    if call.device == "cpu":
        off = replace(flags, onednn=False)
        yield "torch.backends.mkldnn.flags(enabled=False)", replace(call, flags=off)
    else:
        steady, off = replace(flags, benchmark=False), replace(flags, cudnn=False)
        yield "torch.backends.cudnn.benchmark = False", replace(call, flags=steady)
        yield "torch.backends.cudnn.flags(enabled=False)", replace(call, flags=off)
    if dtype == "float32":
        yield "float64 for this call", call_changes.retyped(plain, "float64")
    if call.device == "cuda":
        moved = {name: replace(e, device="cpu") for name, e in call_changes.layouts(call).items()}
        yield "the CPU for this call", replace(call_changes.with_layouts(call, moved), device="cpu")
