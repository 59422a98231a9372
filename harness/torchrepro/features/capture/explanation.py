"""A recording in plain words: what failed, and the facts that may say why."""

import re
import shlex
from collections.abc import Sequence

from torchrepro.features.capture import casefile
from torchrepro.model import text
from torchrepro.model.call_cases import recorded
from torchrepro.model.programs.recordings import CallEnding, FailedCall, Recording
from torchrepro.shared.calls.description import Call, Layout
from torchrepro.shared.logs.capture_log import GpuMemory
from torchrepro.shared.operators import formats
from torchrepro.shared.operators.traits import Family

_PASSES = ("forward", "backward", "second backward")
_ENDINGS = {
    CallEnding.RAISED: "{} raised in its {} pass",
    CallEnding.CAUGHT: "{} raised in its {} pass, and the script caught the error",
    CallEnding.DIED: "the process died inside {}, in its {} pass",
    CallEnding.UNFINISHED: "{} had not returned from its {} pass when the script was stopped",
    CallEnding.NAN: "{} made NaN in its {} pass",
}
_REPORTED_LATE = re.compile(r"CUDA error|illegal|misaligned|device-side|EXECUTION_FAILED")
_MOST_16_BIT = 65_535
_MOST_32_BIT = 2**31 - 1
_MOST_TENSORS = 8
_UNSEEN = "compiled regions (torch.compile, TorchScript, CUDA graphs) and other processes"


def facts(call: Call, gpu_memory: GpuMemory | None = None) -> list[str]:
    """What is unusual in a call. Each is a lead, which `shrink` can confirm."""
    tensors = {**call.tensors, **{f"output {k}'s gradient": v for k, v in call.gradients.items()}}
    found = [
        fact
        for name, layout in tensors.items()
        if not name.startswith("params")  # They are views of one buffer by design.
        for fact in _of_layout(name, layout)
    ]
    found += _limits(call)
    if gpu_memory and gpu_memory.is_nearly_full:
        free, total = text.size(gpu_memory.free), text.size(gpu_memory.total)
        found.append(
            f"only {free} of the GPU's {total} was free; cuDNN often reports a lack of "
            "workspace as another error"
        )
    return found


def _of_layout(name: str, layout: Layout) -> list[str]:
    found = []
    if not layout.count:
        found.append(f"{name} is empty")
    elif not layout.is_contiguous():
        is_channels_last = layout.is_contiguous(channels_last=True)
        how = "channels_last" if is_channels_last else "a permuted or sliced view"
        found.append(f"{name} is not contiguous: it is {'expanded' if layout.is_expanded else how}")
    if layout.is_float and not layout.is_aligned:
        found.append(
            f"{name} starts {layout.offset_bytes:,} bytes into its storage, which is not a "
            "multiple of the 16 that vector loads need"
        )
    if layout.count > _MOST_32_BIT:
        found.append(f"{name} has {layout.count:,} elements, past the 32-bit limit of 2^31 - 1")
    return found


def _limits(call: Call) -> list[str]:
    first = next(iter(call.tensors.values()), Layout((), ()))
    shape, given = (*first.shape, 0, 0), call.arguments
    family = call.traits.family if call.form else None
    found = []
    if family is Family.RESAMPLING and call.device == "cpu" and first.dtype in formats.HALVES:
        plane = first.count // max(shape[0] * shape[1], 1)
        if plane >= 1 << 15:
            found.append(
                f"the {first.dtype} image has {plane:,} pixels; on a CPU, 16-bit grid_sample is "
                "known to go wrong from about 32,768"
            )
    if call.device != "cuda":
        return found
    sizes = {}
    if family in (Family.RESAMPLING, Family.ATTENTION):
        sizes["the batch"] = shape[0]
    if call.form and call.form.layer == "recurrent":
        packed = call.tensors.get("batch_sizes")
        sizes["the sequence length"] = (
            packed.count if packed else shape[bool(given.get("batch_first"))]
        )
        if not given.get("train") and call.order:
            found.append("the layer is in eval mode, in which cuDNN has no backward pass")
        if call.order > 1:
            found.append("cuDNN's recurrent layers have no second derivative")
    found += [
        f"{what} is {size:,}, past a known limit of {_MOST_16_BIT:,}"
        for what, size in sizes.items()
        if size > _MOST_16_BIT
    ]
    return found


def report(
    recording: Recording,
    out: str,
    tensors_file: str | None,
    similar: Sequence[str],
    sync: bool,
    stack: Sequence[str],
) -> list[str]:
    """`similar` describes the bundled cases that share the symptom."""
    failure = recording.failure
    lines = []
    if failure:
        lines += _failure(failure, similar)
    if recording.error:
        cause = recording.error.split("\n")[0][:300]
        lines.append(f"torchrepro: the script ended outside any recorded call: {cause}")
        if last := recording.last:
            lines.append(
                f"  the last call before it was {recorded.name(last.call)}, at {last.line}"
            )
    said = (failure.message if failure else "") + (recording.error or "")
    if _REPORTED_LATE.search(said) and not sync:
        lines.append("CUDA reports a fault late. To be sure of the call, capture with --sync.")
    if recording.stopped:
        lines.append(f"torchrepro: stopped the script after {recording.stopped}")
    if recording.calls:
        first = ", the failing one first" if failure else ""
        lines.append(
            f"torchrepro: wrote {text.counted(len(recording.calls), 'call')} to {out}{first}"
        )
    else:
        why = "no call was recorded" if recording.torch else "the script never imported torch"
        lines.append(f"torchrepro: {why}, so {out} was not written")
    rows = [["not seen", _UNSEEN]]
    rows += [["not recorded", each] for each in recording.unseen]
    if recording.left_out:
        rows.append(["left out", f"{recording.left_out:,} later calls, as the file is full"])
    if recording.is_cut_short:
        rows.append(["cut short", "the recording stopped early, as its disk could not be written"])
    if tensors_file:
        rows.append(["tensors", f"{tensors_file} holds the failing call's weights and data"])
    if failure:
        case = f"{out}::{casefile.names(recording.calls)[0]}"
        words = ["torchrepro", "shrink", case, "--mode", failure.call.mode, *stack]
        rows.append(["next", shlex.join(words)])
    elif recording.calls:
        rows.append(["next", shlex.join(["torchrepro", "run", out, *stack])])
    return [*map(text.printable, lines), *text.table(rows, "  ")]


def _failure(failure: FailedCall, similar: Sequence[str]) -> list[str]:
    call, gpu_memory = failure.call, failure.gpu_memory
    order = call.order or failure.place.backward
    title = _ENDINGS[failure.ending].format(recorded.name(call), _PASSES[order])
    rows = [["failure", casefile.headline(failure.message)], *failure.rows]
    shown = [each for each in call.tensors.items() if not each[0].startswith("params")]
    rows += [[name, _tensor(each)] for name, each in shown[:_MOST_TENSORS]]
    rows += [["gradient", _tensor(each)] for each in call.gradients.values()]
    rows += [["call", each.partition(" = ")[2]] for each in recorded.draft(call).step]
    autocast = f", autocast to {call.flags.autocast}" if call.flags.autocast else ""
    rows.append(["mode", call.mode + autocast])
    if gpu_memory:
        free, total = text.size(gpu_memory.free), text.size(gpu_memory.total)
        rows.append(["GPU memory", f"{free} free of {total}"])
    rows += [["note", each] for each in facts(call, gpu_memory)]
    rows += [["like", each] for each in similar]
    return [f"torchrepro: {title}", *text.table(rows, "  ")]


def _tensor(layout: Layout) -> str:
    offset = f", offset {layout.offset:,}" if layout.offset else ""
    return f"{layout.dtype} {layout.shape} on {layout.device}, strides {layout.strides}{offset}"
