"""Naming a failing call's cause, so that the calls which show one fault become one finding."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Callable

from torchrepro import call_changes
from torchrepro.calls import Call
from torchrepro.judgements import Judgement
from torchrepro.protocol import Outcome
from torchrepro.worker.fuzz import samples
from torchrepro.worker.fuzz.generators import chains

Judge = Callable[[Call], Judgement]

_ASSERTION = re.compile(r'INTERNAL ASSERT FAILED at "?[^"]*/([^/"]+)"?:(\d+)')
_FORMS = re.compile(r"[123]d|_with_indices|_past_2g|_ex$|_$|^(linalg|special)\.")
# One of a list's tensors stands for all, and so does one of a norm's statistics.
_ROLE = re.compile(r"[ \d]+$|(?<=^running)_.*")
# Operators that share their kernels, by the name of one of them.
_KIN = {
    "softmax": r"(log_)?softm(ax|in)",
    "conv": r"conv(_transpose)?",
    "norm": r"(vector_|matrix_)?norm|normalize|dist|pairwise_distance",
    "var": r"(std|var)(_mean)?",
    "batch_norm": r"(batch|instance)_norm",
    "nll_loss": r"nll_loss|cross_entropy",
    "matmul": r"(add|badd)?b?m[mv]|matmul|linear|__rmatmul__|einsum|tensordot|inner",
    "fft": r"fft\.i?[rh]?fft[2n]?|i?stft",
    "median": r"(nan)?median",
    "triu": r"tri[lu]",
    "pixel_shuffle": r"pixel_(un)?shuffle",
    "fused optimizer": r"SGD|AdamW?|Adagrad",
    "rnn": r"(lstm|gru|rnn_tanh|rnn_relu)(_cell)?",
}


def family(call: Call) -> str:
    name = _FORMS.sub("", samples.name_of(call.operator))
    name = next((kin for kin, pattern in _KIN.items() if re.fullmatch(pattern, name)), name)
    if mode := call.arguments.get("mode") if name == "interpolate" else None:
        name += " antialias" if call.arguments.get("antialias") else f" {mode}"
    if call.operator == chains.NAME:
        name += " of " + " ".join(chains.operators(call))
    return f"{call.device}{' compiled' if call.compiled else ''} {name}"


def of(call: Call, judgement: Judgement, judge: Judge) -> str:
    """`judge` is asked about simpler forms of the call."""
    if judgement.error:
        if found := _ASSERTION.search(judgement.error):
            return f"{call.device} assertion at {found[1]}:{found[2]}"
        words = re.sub(r"[-\d\[\], ]*\d[\]\d]*", " N", judgement.error.partition("\n")[0])
        return f"{family(call)}: {words[:80]}"
    if judgement.outcome is not Outcome.WRONG:
        return f"{family(call)}: {judgement.outcome.value}"
    return f"{family(call)}: {_condition(call, judge)}"


def _condition(call: Call, judge: Judge) -> str:
    def passes(simpler: Call) -> bool:
        return simpler != call and judge(simpler).outcome is Outcome.PASS

    if call.compiled:
        return "wrong"
    if passes(call_changes.all_dense(call)):
        for name, layout in call_changes.layouts(call).items():
            if layout.oddities and passes(call_changes.with_layouts(call, {name: layout.dense()})):
                return f"the layout of {_ROLE.sub('', name)}"
        return "a layout"
    is_narrow = "float16" in call_changes.main_dtype(call) or call.flags.autocast
    wide = replace(call_changes.retyped(call, "float32"), flags=replace(call.flags, autocast=None))
    return "16 bits" if is_narrow and passes(wide) else "wrong"
