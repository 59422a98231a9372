"""Why a call or an output was not checked. Both sides import this module."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class Reason(Enum):
    """Each value is the answer's wording, with room for a detail."""

    # Gaps: the watch did not see the work.
    UNWATCHED_THREAD = "a thread that ran unwatched"
    UNWATCHED_PROCESS = "a process that ran unwatched"
    OUTSIDE_DISPATCHER = "{}, which runs outside torch's dispatcher"
    GRAPH_REPLAY = "its replays run unseen"
    BETWEEN_GRAPHS = "eager code between its graphs runs unseen"
    NO_GRAPH = "a call of a compiled function ran no graph"
    GRAPH_GRADIENT = "the gradient of a graph that cannot be run a second time"
    CUSTOM_BACKWARD = "a custom backward pass, whose formula was not checked"
    HIGHER_ORDER = "a higher-order operator, whose inside runs unseen"
    LATE_BRANCH = "a branch that first ran in a step that was not watched"
    PROFILED = "calls that ran only while the program was profiling"
    WATCH_FAILED = "torchrepro itself failed on it ({})"

    # Gaps: the call was seen, and not judged.
    RANDOM = "random"
    UNCONFIRMED = "it {} once, and was right on copies of its inputs"
    COLLECTIVE = "a collective"
    CUSTOM_OPERATOR = "a custom operator"
    SIDE_EFFECT = "it {}, so it is never run twice"
    UNFOLLOWED = "it leaves memory unwritten, which could not be followed"
    COMPILED_REFERENCE = "its reference is not used inside a compiled graph"
    FOREIGN_GRAPH = "its graph has a collective or a custom operator"
    UNCOPIED_GRAPH = "its graph cannot be copied"
    NOT_PLAIN = "it works on {}"
    NO_FLOAT64_FORM = "it has no float64 form"
    OPEN_ORDER = "the order of its results is left open"
    READS_LAYOUT = "its results depend on its input's layout"
    OVERLAP = "its output overlaps an input, which torch leaves undefined"
    UNFINISHED = "the program ended before its verdict"
    TOO_LARGE = "too large to check in the memory that is free"
    JUDGE_FAILED = "its reference could not be computed ({})"
    UNREPEATABLE = "the trusted run gives other values from run to run"
    UNMATCHED = "only one of the two runs computes it"
    OTHER_DRAWS = "the two runs draw other random numbers"
    NAN_IN_BOTH = "it is NaN in both runs, which would hide any change"
    OVERFLOWED = "in every step a GradScaler found its gradients too large"
    READ_BY_LIBRARY = "a library reads other values from it, which no line of the program sees"
    LATER_CALL = "a later call {}"

    # There is nothing to judge, or other calls stand for it.
    EMPTY = "it has no elements, so nothing was compared"
    NO_VALUES = "it works on {}, which hold no values"
    RAISED = "it raised"
    LOOP = "a backward formula calls it on many more shapes, and is checked as a whole"
    DRAWN = "random, and passed the tests of its support and distribution"
    FILLED_UP = "it drew categories of probability 0, since a row has too few others"
    DROPOUT = "it has dropout, and is checked with that off"
    PARTS_ONLY = "its operators were checked, but not their combination: {}"
    GRAPHS_ONLY = "its Python {}, so only its graphs were checked"
    SAMPLED = "it differs only in a length from calls that were checked"

    # Its values agree with the reference, but that proves nothing.
    DOUBTED_REFERENCE = "{}"
    NAN_IN_REFERENCE = "NaN in float64 too"
    ROUNDS_TO_NAN = "rounding alone can turn it into NaN"
    SKIPPED_UPDATE_PASSES = "its update is within rounding, so a skipped one would pass"
    ZEROS_PASS = "so sensitive to rounding that zeros would pass"

    # Its values are beyond their allowance, and a waiver of `judge/waivers.py` covers that.
    NEAR_TIES = "near ties may have fallen otherwise, and could not be replayed"
    UNMODELLED_ROUNDING = "it rounds in a way that its allowance does not show"
    FEW_ROUNDINGS = "it is off by a few roundings, no more"
    EQUAL_TERMS = "it sums equal terms, whose roundings do not cancel"
    NEXT_LEVEL = (
        "a value fell into the next pixel level or bin, as its kernel rounds in its own way"
    )
    REPEATED_INDICES = "it stores several values in one place, of which any may stay"
    SHARED_GRADIENT = "a gradient's shares along an expanded axis are left open"
    FORCED_OVERFLOW = "a value on the way to it overflows the dtype that was asked for"
    SLIGHT_ERROR = "its error is slight beside its values"
    ILL_POSED = "it is ill-posed, by repeated values or as the gradient of a NaN"

    @property
    def key(self) -> str:
        """Its name in JSON."""
        return self.name.lower()

    @property
    def is_waiver(self) -> bool:
        return self in _WAIVERS

    @property
    def is_gap(self) -> bool:
        """Whether it leaves work whose values nobody examined."""
        return self in _GAPS


_GAPS = frozenset(list(Reason)[: list(Reason).index(Reason.EMPTY)])
_WAIVERS = frozenset(list(Reason)[list(Reason).index(Reason.NEAR_TIES) :])


@dataclass(frozen=True)
class Unchecked:
    reason: Reason
    detail: str = ""

    @property
    def words(self) -> str:
        return self.reason.value.format(self.detail)
