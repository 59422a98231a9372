"""Operators on quantized tensors. Each result is held to the level next to the right one."""

from __future__ import annotations

from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.operators.formats import FORMATS
from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.judge.calls.op_call import OpCall, describe
from torchrepro.worker.judge.compare import allowance, magnitudes, verdict
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.oracles.formulas import quantized
from torchrepro.worker.judge.references import placing
from torchrepro.worker.ops import judging
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall

_NEAREST, _NEXT = 0.501, 1.5
"""In levels. Kernels round their inner sums, so only quantizing itself must give the nearest."""


def applies(call: LiveCall) -> bool:
    operator = describe(call.function)
    if operator.is_aten and not operator.traits.requantizes:
        return operator.kind is not Kind.RANDOM and any(
            e.is_quantized for e in tensors_in(call.args)
        )
    return bool(quantized.form_of(OpCall.bind(call.function, call.args, call.kwargs)))


class Pending:
    def __init__(self, call: OpCall) -> None:
        if not placing.fits(sum(each.numel() for each in call.tensors), call.device):
            raise placing.TooLarge
        self._real = call.mapped(lambda each: quantized.real_values(each).clone())

    def judge(self, returned: Any) -> Judgement:
        call, got = self._real, tensors_in(returned)[0]
        if not (got.is_quantized or got.is_floating_point()):
            return unchecked(Reason.NOT_PLAIN, "quantized tensors")
        right = tensors_in(call.run(quantized.form_of(call)))[0].to(got.device)
        slack = quantized.error_of_its_input(call)
        if got.is_quantized:
            (step, zero), info = quantized.levels(got), torch.iinfo(got.dtype)
            right = (right / step + zero).clamp(info.min, info.max).sub(zero).mul(step)
            slack = slack + step * (_NEAREST if call.traits.requantizes else _NEXT)
        most = torch.as_tensor(slack).to(right).expand_as(right)
        usual = allowance.fixed(right, None, FORMATS["float32"].limit / 10, "float32")
        allowed = allowance.Allowance(lambda size, window: usual.of(size, window) + most[window])
        values, scale = quantized.real_values(got), magnitudes.rms(right) or 1.0
        compared = verdict.Comparison(values, right, allowed, scale)
        found = OutputVerdict("output", compared, verdict.judge(compared), 0.0)
        return judging.of_verdicts([found], [], [])
