"""Naming a failing call's cause, so that the calls which show one fault become one finding."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Callable

from torchrepro.shared.calls import call_changes, roles
from torchrepro.shared.calls.description import Call, Layout
from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.messages.fuzzing import LAYOUT_CAUSE
from torchrepro.shared.messages.outcomes import FaultKind, Outcome
from torchrepro.shared.operators.formats import HALVES
from torchrepro.shared.operators.table import kin_of
from torchrepro.worker.cases import exceptions
from torchrepro.worker.fuzz import extremes
from torchrepro.worker.fuzz.generators import chains

Judge = Callable[[Call], Judgement]

_ASSERTION = re.compile(r'INTERNAL ASSERT FAILED at "?[^"]*/([^/"]+)"?:(\d+)')
_WRONG_SHAPE = "returned an invalid gradient"
"""A wrong result, which autograd notices only at some sizes."""


def family(call: Call) -> str:
    name = kin_of(call.operator)
    if call.traits.blends_pixels and (mode := call.arguments.get("mode")):
        name += " antialias" if call.arguments.get("antialias") else f" {mode}"
        name = "adaptive_avg_pool" if mode == "area" else name
    if call.operator in chains.NAMES:
        name += " of " + " ".join(chains.operators(call))
    return f"{_place(call)} {name}"


def of(call: Call, judgement: Judgement, judge: Judge) -> str:
    """`judge` is asked about simpler forms of the call."""

    def passes(simpler: Call) -> bool:
        return simpler != call and judge(simpler).shows_no_fault

    if call.kernel:
        return f"{family(call)}: {judgement.words}"
    if found := _ASSERTION.search(judgement.error or ""):
        return f"{call.device} assertion at {found[1]}:{found[2]}"
    can_vary = not (judgement.outcome is Outcome.TIMEOUT or exceptions.gpu_fault())
    is_silent_chain = call.operator == chains.VIEWS and judgement.outcome is Outcome.WRONG
    if can_vary and is_silent_chain and (cause := _of_any_update(call, judge)):
        return cause
    can_vary = can_vary and not call.compiled  # Each trial would compile.
    if can_vary and passes(call_changes.all_dense(call)):
        # Stray memory shows as wrong values in one call, and as a crash in another.
        way = f", refused as {_oddity(call)}" if judgement.error else ""
        return family(call) + LAYOUT_CAUSE + _role_that_matters(call, passes) + way
    if _WRONG_SHAPE in (judgement.error or ""):
        return f"{family(call)}: {Outcome.WRONG.value}"
    if judgement.error:
        said = judgement.error.replace(" raised:\n", ": ").partition("\n")[0]
        words = re.sub(r"[-\d\[\], ]*\d[\]\d]*", " N", said)
        who = f"{_place(call)} {call.operator}" if call.operator in chains.NAMES else family(call)
        return f"{who}: {words[:80]}"
    if can_vary and passes(extremes.without(call)):
        return f"{family(call)}: {extremes.CAUSE}"
    if any(each.kind is FaultKind.INF for each in judgement.faults):
        return f"{family(call)}: overflow"  # A narrow dtype only gets there sooner.
    is_narrow = can_vary and (call_changes.main_dtype(call) in HALVES or call.flags.autocast)
    wide = replace(call_changes.retyped(call, "float32"), flags=replace(call.flags, autocast=None))
    return f"{family(call)}: {'16 bits' if is_narrow and passes(wide) else judgement.outcome.value}"


def _place(call: Call) -> str:
    return f"{call.device} compiled" if call.compiled else call.device


def _of_any_update(chain: Call, judge: Judge) -> str | None:
    """If the input's layout or one view is enough, the chain's other operators do not matter."""
    name, dense = f"{_place(chain)} {chain.operator}", call_changes.all_dense(chain)
    if dense != chain and judge(dense).shows_no_fault:
        return name + LAYOUT_CAUSE + roles.DATA
    for view, simpler in chains.with_one_view(dense):
        if judge(simpler).outcome is Outcome.WRONG:
            return f"{name}: an update through {view}"
    return None


def _oddity(call: Call) -> str:
    """One kernel words its refusal of a layout in many ways, so the words cannot group them."""
    layouts = call_changes.layouts(call).values()
    if not all(each.is_contiguous() for each in layouts):
        return "strided"
    return "oddly strided" if all(each.is_aligned for each in layouts) else "misaligned"


def _role_that_matters(call: Call, passes: Callable[[Call], bool]) -> str:
    odd: dict[str, dict[str, Layout]] = {}
    # A channels_last tensor is blamed last. If a fault needs it and a second odd layout, it has
    # only chosen the kernel, which then misreads the second tensor.
    named = call_changes.layouts(call).items()
    for name, layout in sorted(named, key=lambda each: each[1].oddities == ("channels_last",)):
        if layout.oddities:
            odd.setdefault(roles.of(call, name), {})[name] = layout.dense()
    for role, dense in odd.items():
        if len(odd) == 1 or passes(call_changes.with_layouts(call, dense)):
            return role
    return roles.DATA
