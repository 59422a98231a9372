"""A function of a packed weight, held against the same on the plain weight that it stands for."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.reasons import Reason
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.compare import allowance, magnitudes, verdict
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.references import placing
from torchrepro.worker.ops import judging
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in, with_tensors
from torchrepro.worker.watch.observer import LiveCall

_MOST_FROM_ACTIVATIONS = 0.5
"""Of the result as a whole. A quantized layer may round its input too, to as few as four bits."""
_NO_FORM = unchecked(Reason.NOT_PLAIN, "wrapped tensors")


def applies(call: LiveCall) -> bool:
    return any(map(_unpacker, tensors_in((call.args, call.kwargs))))


def judge(call: LiveCall, result: Any) -> Judgement:
    given = tensors_in((call.args, call.kwargs))
    is_new = isinstance(result, torch.Tensor) and not any(result is each for each in given)
    if not (is_new and is_plain(result) and result.is_floating_point()):
        return _NO_FORM
    if not placing.fits(sum(each.numel() for each in (*given, result)), result.device):
        return unchecked(Reason.TOO_LARGE)

    def reference(*tensors: torch.Tensor) -> Any:
        args, kwargs = with_tensors((tuple(call.args), call.kwargs), tensors)
        return call.function(*args, **kwargs)

    def roughly(unpacked: list[torch.Tensor]) -> Judgement:
        wide = (each.double() if each.is_floating_point() else each for each in unpacked)
        with isolation.same_generators(result.device) as has_drawn:
            right = reference(*(each.clone() for each in wide))
        anything = allowance.Allowance(lambda size, _: size + 1e300, overall=_MOST_FROM_ACTIVATIONS)
        compared = verdict.Comparison(result.detach(), right, anything, magnitudes.rms(right) or 1)
        found = OutputVerdict("output", compared, verdict.judge(compared), 0.0)
        return unchecked(Reason.RANDOM) if has_drawn else judging.of_verdicts([found], [], [])

    ways = [_unpacker(each) for each in given]
    unpacked = judging.safely(lambda: [getattr(e, w)() if w else e for e, w in zip(given, ways)])
    if isinstance(unpacked, Judgement) or not all(map(is_plain, unpacked)):
        return _NO_FORM
    if "dequantize" in ways:
        return judging.safely(functools.partial(roughly, unpacked))
    return judging.judge_outputs(reference, unpacked, {}, result)


def _unpacker(tensor: torch.Tensor) -> str | None:
    """The method by which its class gives plain values. One that rescales its input has none."""
    kind = type(tensor)
    if kind in (torch.Tensor, torch.nn.Parameter) or vars(tensor).get("act_pre_scale") is not None:
        return None
    names = ("dequantize", "to_dense")
    return next((e for e in names if getattr(kind, e) is not getattr(torch.Tensor, e)), None)
