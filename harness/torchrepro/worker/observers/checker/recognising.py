"""Telling which distinct call a live one is, and whether it can be judged at all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any

from torchrepro.shared.calls.judgements import unchecked
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.check_log import Level
from torchrepro.worker.judge import refusals
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.observers.checker.examining import Inside, of_a_combination
from torchrepro.worker.observers.checker.registry import CallRegistry, SeenCall
from torchrepro.worker.observers.checker.turns import Turns
from torchrepro.worker.ops import descriptions
from torchrepro.worker.ops.descriptions import NotRecordable
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall
from torchrepro.worker.watch.watch import Watch

_MOST_IN_A_FORMULA = 32
"""Of one operator. Attention's backward pass, which has no loop, makes about ten."""


class Recogniser:
    def __init__(self, watch: Watch, registry: CallRegistry, turns: Turns, inside: Inside) -> None:
        self._watch, self._registry, self._turns, self._inside = watch, registry, turns, inside
        self._calls_by_formula: Counter[tuple[int, Any]] = Counter()

    def know(self, call: LiveCall, level: Level) -> SeenCall | None:
        given = (call.function, call.args, call.kwargs)
        try:
            key: Hashable = descriptions.key(*given)
            known = self._registry.known.get(key)
            if known is None and level is Level.OPERATOR and self._is_in_a_loop(call):
                self._registry.decline(call.name, level, unchecked(Reason.LOOP), call.place)
            elif known is None and not self._turns.skips(call, level):
                described = descriptions.describe(*given)
                known = self._registry.add(key, described.name, level, call.place(), described)
                if level is Level.OPERATOR:
                    self._refuse_if_need_be(known, OpCall.bind(*given))
        except NotRecordable as error:
            refusal = refusals.of_tensors(tensors_in(given)) or unchecked(
                Reason.NOT_PLAIN, str(error)
            )
            if level is Level.WHOLE:
                refusal = of_a_combination(refusal)
            self._registry.decline(call.name, level, refusal, call.place)
            return None
        return known

    def _refuse_if_need_be(self, known: SeenCall, call: OpCall) -> None:
        refusal = refusals.of_call(call)
        if refusal is None:
            return
        if refusal.reason is Reason.RANDOM and call.traits.support:
            known.is_draw = True
            return
        known.is_declined = True
        if refusal.reason is Reason.RANDOM and call.draws_dropout:
            known.has_dropout = bool(self._inside.function or self._watch.note())
        self._registry.judged(known, unchecked(Reason.DROPOUT) if known.has_dropout else refusal)

    def _is_in_a_loop(self, call: LiveCall) -> bool:
        """Asked of each new call. Some backward formulas make one for each position of an axis."""
        if (function := self._watch.note()) is None:
            return False
        self._calls_by_formula[id(function), call.function] += 1
        return self._calls_by_formula[id(function), call.function] > _MOST_IN_A_FORMULA
