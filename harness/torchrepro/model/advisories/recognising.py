"""Which bundled fault a faulty call is, and which ones a program's calls could meet."""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from torchrepro.model.advisories import ranges, report
from torchrepro.model.advisories.ranges import Range, Status
from torchrepro.model.advisories.records import Advisories, Advisory, ModeFamily, Versions
from torchrepro.model.cells import signatures
from torchrepro.model.known import triggers
from torchrepro.model.known.triggers import Trigger
from torchrepro.shared.calls import roles
from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.messages.outcomes import Fault, FaultKind, Outcome
from torchrepro.shared.messages.stacks import Stack
from torchrepro.shared.operators.table import TABLE, plain_name

_LEAST_POWER_THAT_MUST_BE_MET = 24
"""A case's smaller size says little, since its healthy variant may lie far below the edge."""
_TELLING = re.compile(
    r"16 bits|given |mode=(?!bilinear)|antialias|\w+ is expanded"
    r"|zero_infinity|scale_grad|attn_mask is float"
)
"""Traits that choose another kernel, whether or not a healthy variant shows that."""
_TAKEN_FOR = {"expanded": "sliced", "oddly strided in an axis of size 1": "channels_last"}
"""A kernel that takes a sliced tensor for a dense one takes an expanded one for that too, and
torch guesses a memory format from the strides of all axes."""
_STRAYING = frozenset(["sliced", "expanded"])
_NOT_CONTIGUOUS = frozenset(["sliced", "permuted"])
"""Not channels_last, which has kernels of its own, nor expanded, which repeats values."""
_OTHER_KERNELS = frozenset([triggers.GRADIENT, triggers.NARROW])
_KIN = {plain_name(k.partition("::")[2]): row["kin"] for k, row in TABLE.items() if "kin" in row}
_FEW_ORDERS = 2
"""The powers of ten by which other sizes and values move one fault's error."""
_FEW_FAULTS = 5
_GARBAGE = (Outcome.WRONG, Outcome.CRASH)


@dataclass(frozen=True)
class Known:
    case: str
    status: Status
    found_in: str
    fixed_in: str | None
    workaround: str | None
    source: str | None
    is_silent: bool
    needs_extreme_values: bool = False

    @property
    def words(self) -> str:
        fix = f"fixed in {self.fixed_in}" if self.fixed_in else "no fix known"
        return f"found in {self.found_in}, {fix}"


@dataclass(frozen=True)
class Sighted:
    """A faulty call."""

    call: Call
    judgement: Judgement
    smallest: Call | None = None
    """With nothing that its fault does not need."""
    operators: Collection[str] = ()
    """Those of a compiled part."""
    has_extreme_values: bool = False
    is_a_programs: bool = False
    """A user acts on the name, so the advisory's symptom and its dates must bear it out too."""


def match(
    sighted: Sighted, stack: Stack, advisories: Advisories, index: Iterable[Trigger]
) -> Known | None:
    """A fault that was fixed before this release is no match: it would have come back."""
    found = []
    for trigger in _candidates(sighted, advisories, list(index)):
        if (advisory := advisories.by_case.get(trigger.case)) is None:
            continue
        alike = [each for each in _ranges(advisory, trigger) if _fails_alike(each, sighted)]
        versions = Versions.of(stack, sighted.call.mode)
        if sighted.is_a_programs:
            alike = [e for e in alike if _bears_out(e, trigger, sighted.judgement, versions)]
        if alike:
            known = _known(advisory, alike, versions)
            if not known.status.is_absent:
                found.append((known.status.is_present, _likeness(trigger, sighted), known))
    return max(found, key=lambda each: each[:2])[2] if found else None


def reached(
    calls: Sequence[tuple[Call, Collection[str]]],
    stack: Stack,
    advisories: Advisories,
    index: Iterable[Trigger],
) -> dict[str, tuple[int, Known]]:
    """On any release. For each case, the position of the first call that meets its trigger."""
    by_name: dict[str, list[int]] = {}
    for at, (call, operators) in enumerate(calls):
        for name in operators or [plain_name(call.name)]:
            by_name.setdefault(name, []).append(at)
    found: dict[str, tuple[int, Known]] = {}
    for trigger in index:
        advisory = advisories.by_case.get(trigger.case)
        for at in by_name.get(trigger.operator, ()) if advisory else ():
            assert advisory
            call = calls[at][0]
            own = [each for each in _ranges(advisory, trigger) if _has_mode(each, call)]
            if own and trigger.is_met(*calls[at]):
                known = _known(advisory, own, Versions.of(stack, call.mode))
                known = replace(known, needs_extreme_values=trigger.has_extreme_values)
                if (
                    trigger.case not in found
                    or known.status.rank < found[trigger.case][1].status.rank
                ):
                    found[trigger.case] = (at, known)
                break
    return found


def _candidates(
    sighted: Sighted, advisories: Advisories, index: Sequence[Trigger]
) -> list[Trigger]:
    """`fuzz` makes one finding of an operator's kin, so their faults count for its calls too."""
    call = sighted.call
    own = [each for each in index if _has_its_operator(each, sighted)]
    is_eager_fuzzing = not (sighted.is_a_programs or call.compiled)
    kin = [e for e in index if is_eager_fuzzing and e not in own and _has_its_kin(e, call)]
    if is_eager_fuzzing and (sighted.judgement.error or call.source):
        # A fault that no single dense call shows has no trigger, so its case's name must do.
        name, triggered = plain_name(call.name), {each.case for each in index}
        named = (e for e in advisories.by_case if e.startswith(f"{name}_") and e not in triggered)
        traits = tuple(triggers.unusual(call))
        own += [Trigger(each, "reported", call.device, False, name, traits) for each in named]
    if sighted.judgement.error:  # Its own words say which fault it is.
        is_empty = triggers.EMPTY in triggers.unusual(sighted.smallest or call)
        return [each for each in own + kin if is_empty or triggers.EMPTY not in each.edge]
    if len({each.case for each in own + kin}) <= _FEW_FAULTS:
        own += [
            each
            for each in kin
            if _ignores_strides(each) or _has_its_kind(each, sighted, advisories)
        ]
    is_crowded = len({each.case for each in own}) > _FEW_FAULTS
    return [each for each in own if _could_be(each, sighted, is_crowded)]


def _has_its_kin(trigger: Trigger, call: Call) -> bool:
    is_there = (trigger.device, trigger.compiled) == (call.device, False)
    return is_there and _KIN.get(trigger.operator, "") == call.traits.kin


def _has_its_kind(trigger: Trigger, sighted: Sighted, advisories: Advisories) -> bool:
    """Whether its values were wrong in the same way, such as by an Inf."""
    advisory = advisories.by_case.get(trigger.case)
    seen = (each.failure for each in advisory.failures if each.failure) if advisory else ()
    kinds = {fault.kind for each in seen for fault in each.faults}
    return any(each.kind in kinds for each in sighted.judgement.faults)


def _ignores_strides(trigger: Trigger) -> bool:
    return not _NOT_CONTIGUOUS.isdisjoint(trigger.edge)


def _has_its_operator(trigger: Trigger, sighted: Sighted) -> bool:
    call = sighted.call
    if (trigger.device, trigger.compiled) != (call.device, call.compiled):
        return False
    if not trigger.compiled:
        return trigger.operator in (plain_name(call.name), call.traits.runs_kernel_of)
    shared = set(trigger.operators) & set(sighted.operators)
    return trigger.operator in shared and 2 * len(shared) >= len(trigger.operators)


def _could_be(trigger: Trigger, sighted: Sighted, is_crowded: bool) -> bool:
    """Where an operator has many known faults, being that operator's shows too little."""
    call, smallest = sighted.call, sighted.smallest
    if trigger.compiled:
        return not triggers.is_spared(trigger, call.source or "")
    is_set_apart = trigger.has_extreme_values or _shows_its_edge(trigger, smallest or call)
    if is_crowded and not is_set_apart:
        return False
    if trigger.has_extreme_values and not sighted.has_extreme_values:
        return False
    # Exact sizes are left out, as a fault seldom has only the one that its report met.
    needs = [*filter(_must_be_met, trigger.edge), *filter(_TELLING.match, trigger.traits)]
    if not triggers.has_all(call, needs):
        return False
    if _ignores_strides(trigger) and not (sighted.is_a_programs or is_crowded):
        kernels = triggers.unusual(smallest) & _OTHER_KERNELS if smallest else set()
        return kernels <= set(trigger.traits) and _is_strided_alike(trigger, smallest or call)
    edge = set(trigger.edge) & set(trigger.traits)
    if edge and edge.isdisjoint(_with_lookalikes(triggers.unusual(call))):
        return False
    if _lacks_its_odd_vector(trigger, smallest or call):
        return False
    needed = triggers.oddities(smallest) if smallest else set()
    if smallest:
        needed |= triggers.unusual(smallest) & {triggers.GRADIENT, triggers.EMPTY}
    if sighted.has_extreme_values and not sighted.is_a_programs:
        needed.discard("float64")  # They were drawn for that dtype, and fit no other.
    if sighted.judgement.fails_finite_differences:
        needed.discard(triggers.GRADIENT)  # The two passes disagree, and either may be wrong.
    return all(_with_lookalikes({each}) & set(trigger.traits) for each in needed)


def _is_strided_alike(trigger: Trigger, call: Call) -> bool:
    """A kernel that takes one tensor for contiguous misreads any other layout of that role too."""
    odd = (each.partition(" is ") for each in trigger.edge)
    named = [name for name, _, oddity in odd if oddity in _NOT_CONTIGUOUS]
    # Kin number their results apart, and a program has its own names for an operator's tensors.
    given = (e for e in named if e in call.tensors or call.source or roles.of(call, e) == roles.OUT)
    theirs = {roles.of(call, name) for name in given}
    own = (name for name, each in call.tensors.items() if set(each.oddities) - {"misaligned"})
    return any(roles.of(call, name) in theirs for name in own)


def _lacks_its_odd_vector(trigger: Trigger, call: Call) -> bool:
    """A kernel reads a vector of parameters in another way than its data."""
    names = {each.partition(" is ")[0] for each in trigger.edge}
    named = [layout for name, layout in call.tensors.items() if name in names]
    return bool(named) and all(len(each.shape) == 1 and not each.oddities for each in named)


def _shows_its_edge(trigger: Trigger, call: Call) -> bool:
    """Whether it has any of what sets the case apart from a healthy call."""
    if not trigger.edge:
        return False
    layouts = _with_lookalikes(triggers.oddities(call)) - {triggers.NARROW}
    has_its_layout = not layouts.isdisjoint(trigger.traits)
    return has_its_layout or any(triggers.has_all(call, [each]) for each in trigger.edge)


def _with_lookalikes(traits: set[str]) -> set[str]:
    return traits | {each.replace(*pair) for each in traits for pair in _TAKEN_FOR.items()}


def _must_be_met(trait: str) -> bool:
    power = triggers.power_of(trait)
    chooses_a_kernel = "65,535" in trait or trait.startswith("weight has 1 at")
    return chooses_a_kernel or (power or 0) >= _LEAST_POWER_THAT_MUST_BE_MET


def _likeness(trigger: Trigger, sighted: Sighted) -> float:
    call = sighted.call
    own = {*sighted.operators, *triggers.unusual(call)}
    theirs = {*trigger.operators, *trigger.traits}
    has_edge = trigger.compiled or triggers.has_all(call, trigger.edge)
    return has_edge + len(own & theirs) / max(len(own | theirs), 1)


def _ranges(advisory: Advisory, trigger: Trigger) -> list[Range]:
    family = ModeFamily(trigger.device, trigger.compiled)
    return [
        each
        for each in ranges.of_advisory(advisory)
        if each.family == family and each.failures[0].variant == trigger.variant
    ]


def _has_mode(found: Range, call: Call) -> bool:
    """A fault that was seen only with a library, or only without it, needs that."""
    wanted = call.mode.split("-")[:2]
    return any(each.mode.split("-")[:2] == wanted for each in found.failures)


def _fails_alike(found: Range, sighted: Sighted) -> bool:
    judgement = sighted.judgement
    phrase = signatures.of_message(judgement.error or "")
    for failure in (each.failure for each in found.failures if each.failure):
        if failure.kind is Outcome.ERROR and judgement.outcome is Outcome.ERROR:
            is_alike = failure.phrase == phrase
        else:
            kinds = {failure.kind, judgement.outcome}
            is_alike = len(kinds) == 1 or kinds == set(_GARBAGE)
        only_gradients = failure.faults and all("grad" in e.output for e in failure.faults)
        is_forward = sighted.smallest is not None and not sighted.smallest.order
        if is_alike and not (only_gradients and is_forward):
            return _has_mode(found, sighted.call)
    return False


def _bears_out(found: Range, trigger: Trigger, judgement: Judgement, versions: Versions) -> bool:
    """Whether it had begun by this release, and left values that were wrong in the same way."""
    if not any(each.versions.is_at_most(versions) for each in found.failures):
        return False
    published = [fault for each in found.failures if each.failure for fault in each.failure.faults]
    reads_stray_memory = not _STRAYING.isdisjoint(trigger.traits)

    def is_alike(one: Fault, other: Fault) -> bool:
        if one.kind is FaultKind.SHAPE:  # The operator below a function shows it in its values.
            return True
        is_huge = max(one.order or 0, other.order or 0) > 0
        is_any_garbage = reads_stray_memory or is_huge or one.order is other.order is None
        has_strayed = other.is_garbage or other.kind is FaultKind.OUTSIDE
        if one.is_garbage and has_strayed and is_any_garbage:
            return True
        return one.kind is other.kind and abs((one.order or 0) - (other.order or 0)) <= _FEW_ORDERS

    pairs = list(itertools.product(published, judgement.faults))
    return not pairs or any(is_alike(*each) for each in pairs)


def _known(advisory: Advisory, found: Sequence[Range], versions: Versions) -> Known:
    nearest = ranges.nearest(found, versions)
    return Known(
        advisory.case,
        nearest.status(versions),
        report.found_in(nearest),
        report.fixed_in(nearest),
        advisory.workaround if nearest.matches_report else None,
        advisory.source,
        nearest.is_silent_at(versions),
    )
