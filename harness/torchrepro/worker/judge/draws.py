"""Holding a random draw to its support: the values that it may give with these arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.messages.outcomes import Fault, FaultKind, Outcome
from torchrepro.worker.judge import exact_runs
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.function_call import RESULT, FunctionCall
from torchrepro.worker.tensors.plain import as_real
from torchrepro.worker.tensors.trees import tensors_in

_MOST_DEVIATIONS = 10
"""One normal value in 1e23 lies further out."""
_ROUNDINGS = 2


def judge(call: OpCall, returned: Any) -> Judgement:
    drawn, *others = tensors_in(returned)
    assert call.traits.support
    if not drawn.numel():
        return unchecked(Reason.EMPTY)
    if call.traits.support in _OF_THE_WHOLE:
        count = int((~_OF_THE_WHOLE[call.traits.support](call, drawn)).sum())
    else:
        test = _OF_EACH[call.traits.support]
        parts = (_Part(call, drawn, others, each) for each in magnitudes.windows(drawn))
        count = int(sum((~test(each)).sum() for each in parts))
    if not count:
        return unchecked(Reason.DRAWN)
    detail = f"output is outside its support: {count:,} of {drawn.numel():,} elements"
    return Judgement(Outcome.WRONG, faults=(Fault("output", FaultKind.DIFFERS),), detail=detail)


def is_filled_up(call: OpCall, drawn: torch.Tensor) -> bool:
    """Beam sampling relies on that, and drops those draws by their scores, so it is no fault."""
    if call.traits.support != "categories" or call.given("replacement"):
        return False
    return drawn.shape[-1] > 1 and not call.arguments["self"].gather(-1, drawn).all()


def needless_nans(call: FunctionCall, got: torch.Tensor) -> list[OutputVerdict]:
    """Of a function that draws. Its noise may reach a pole of its own formula."""
    if not magnitudes.has_nan(got) or not all(e.isfinite().all() for e in call.tensors.values()):
        return []
    return exact_runs.verdicts(RESULT, got, torch.zeros_like(got), got.isnan())


class _Part:
    """A window of a draw, with the same window of each argument."""

    def __init__(
        self, call: OpCall, drawn: torch.Tensor, others: list[torch.Tensor], window: Any
    ) -> None:
        self.call, self.others = call, others
        self._drawn, self._window = drawn, window
        self.values = self.of(drawn)
        is_float = drawn.is_floating_point() or drawn.is_complex()
        self.info = torch.finfo(drawn.dtype if is_float else torch.float64)

    def of(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        own = value.detach().to(self._drawn.device).expand(self._drawn.shape)[self._window]
        return own if own.dtype == torch.int64 else as_real(own).double()

    def given(self, *names: str, default: Any = None) -> Any:
        found = (self.call.given(name) for name in names)
        return self.of(next((each for each in found if each is not None), default))

    def read(self, name: str) -> Any:
        """None for an argument that the draw has overwritten."""
        return None if name in self.call.written_names else self.given(name)

    def slack(self, size: Any) -> Any:
        return _ROUNDINGS * self.info.eps * abs(size) + self.info.tiny

    def is_about(self, right: torch.Tensor) -> Any:
        is_in_range = right.abs() < self.info.max / 2
        return ((self.values - right).abs() <= self.slack(right)) | ~is_in_range


def _interval(part: _Part) -> Any:
    low, high = part.given("from"), part.given("to")
    slack = part.slack(max(abs(low), abs(high)))
    return (part.values >= low - slack) & (part.values <= high + slack)


def _normal(part: _Part) -> Any:
    mean, deviation = part.given("mean", default=0.0), part.given("std", default=1.0)
    if any(each is given for each in part.call.written for given in _parameters(part.call)):
        return ~part.values.isnan()
    reach = _MOST_DEVIATIONS * deviation + part.slack(mean)
    fits = torch.as_tensor(abs(mean) + reach < part.info.max, device=part.values.device)
    return ((part.values - mean).abs() <= reach) | ~fits


def _parameters(call: OpCall) -> list[torch.Tensor]:
    return tensors_in([v for k, v in call.arguments.items() if k not in call.written_names])


def _integers(part: _Part) -> Any:
    values, high = part.values, part.given("high", "to")
    is_right = _is_whole(values) & (values >= part.given("low", "from", default=0))
    return is_right if high is None else is_right & (values <= high - 1)


def _coin(part: _Part) -> Any:
    chance = part.given("p") if "p" in part.call.operator.parameters else part.read("self")
    chance = 0.5 if chance is None else chance
    return ((part.values == 1) & (chance != 0)) | ((part.values == 0) & (chance != 1))


def _dropout(part: _Part) -> Any:
    chance = 0.0 if part.call.given("train") is False else part.given("p")
    given, is_kept = part.given("input"), part.of(part.others[0]) != 0
    is_kept = is_kept if is_kept.shape == given.shape else is_kept[..., None]  # It is complex.
    scale = 0.0 if chance == 1 else 1 / (1 - chance)
    return part.is_about(given * is_kept * scale) & (is_kept | (chance != 0))


def _counts(part: _Part) -> Any:
    values, most = part.values, part.given("count", default=math.inf)
    return _is_whole(values) & (values >= 0) & (values <= most)


def _slopes(part: _Part) -> Any:
    slope, low, high = (part.given(name) for name in ("noise", "lower", "upper"))
    is_right = (slope == 1) | (
        (slope >= low - part.slack(low)) & (slope <= high + part.slack(high))
    )
    given = part.read("self")
    return is_right if given is None else is_right & part.is_about(given * slope)


def _is_whole(values: torch.Tensor) -> torch.Tensor:
    return values == (values.floor() if values.is_floating_point() else values)


def _permutation(_: OpCall, drawn: torch.Tensor) -> torch.Tensor:
    return drawn.sort().values == torch.arange(len(drawn), device=drawn.device)


def _categories(call: OpCall, drawn: torch.Tensor) -> Any:
    is_possible = call.arguments["self"] > 0
    places = drawn.clamp(0, is_possible.shape[-1] - 1)
    is_right = is_possible.gather(-1, places)
    if not call.given("replacement"):
        # A row with too few possible categories is filled up from the others.
        is_right |= is_possible.sum(-1, keepdim=True) < drawn.shape[-1]
        is_right &= (drawn.sort().values.diff() != 0).all(-1, keepdim=True)
    return is_right & (places == drawn)


_OF_EACH: dict[str, Callable[[_Part], torch.Tensor]] = {
    "unit": lambda part: (part.values >= 0) & (part.values < 1),
    "interval": _interval,
    "normal": _normal,
    "integers": _integers,
    "coin": _coin,
    "dropout": _dropout,
    "positive": lambda part: (part.values >= 0) | _has_no_support(part),
    "counts": lambda part: _counts(part) | _has_no_support(part),
    "numbers": lambda part: ~part.values.isnan(),
    "slopes": _slopes,
}
_OF_THE_WHOLE = {"permutation": _permutation, "categories": _categories}


def _has_no_support(part: _Part) -> bool:
    return not all(bool(each.isfinite().all()) for each in _parameters(part.call))
