"""Judging a call of a random operator, for `fuzz` and for the cases that it writes."""

from __future__ import annotations

from typing import Any

from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.calls.reasons import Reason
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge import distributions, draws
from torchrepro.worker.judge.calls.op_call import OpCall


def judge(call: OpCall, result: Any) -> Judgement:
    """By its support, and then by its distribution."""
    with isolation.isolated():
        found = draws.judge(call, result)
        return (found.reason is Reason.DRAWN and distributions.fault(call, result)) or found


def checked_draw(overload: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What a random overload returns. It raises `AssertionError` if that is no sound draw."""
    result = overload(*args, **kwargs)
    found = judge(OpCall.bind(overload, args, kwargs), result)
    if found.outcome.failed:
        raise AssertionError(found.detail)
    return result
