"""A move from one stack to another: its counts, its verdict, and the words for both.

The dashboard's moves.js has a port of `status` and `conclusion`, which takes the tables from here.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torchrepro.model import text
from torchrepro.model.changes import transitions
from torchrepro.model.changes.transitions import Transition
from torchrepro.model.errors import Exit

VERDICTS = {Exit.OK: "safe", Exit.FAILED: "not safe", Exit.UNKNOWN: "not known to be safe"}
NEWLY_FAILING = "newly failing"
FAILING_OTHERWISE = "failing in another way"
NO_LONGER_CHECKED = "no longer checked"
JUDGED_DIFFERENTLY = "judged differently"
HARMS = {
    NEWLY_FAILING: (Transition.BROKE, Transition.FIRST_FAILURE),
    FAILING_OTHERWISE: (Transition.CHANGED,),
    NO_LONGER_CHECKED: transitions.LOSSES,
}
DOUBTS = {
    JUDGED_DIFFERENTLY: (Transition.REJUDGED,),
    "could not be compared": (Transition.UNDECIDED,),
}


@dataclass(frozen=True)
class Move:
    transitions: Counter[Transition]
    compared: int
    """Cells that ran on both sides."""
    still_failing: int
    is_complete: bool
    """Whether the new side's run finished."""
    slower: int = 0
    untimed: int = 0
    """Cells that passed on both sides, but whose times could not be compared."""
    slower_fails: bool = False

    @property
    def status(self) -> Exit:
        if self.slower_fails and self.slower:
            return Exit.FAILED
        status = transitions.safety(self.transitions, is_complete=self.is_complete)
        return Exit.UNKNOWN if status is Exit.OK and self.slower_fails and self.untimed else status

    @property
    def verdict(self) -> str:
        return VERDICTS[self.status]

    @property
    def conclusion(self) -> str:
        scope = f"{text.counted(self.compared, 'cell')} ran in both"
        scope += f", and {self.still_failing} failed in both" if self.still_failing else ""
        if self.status is Exit.OK:
            slower = f", but {self.slower} got slower" if self.slower else ""
            return f"Nothing broke{slower}. {scope}."
        if self.status is Exit.FAILED:
            harms = self._counted(HARMS, "slower", self.slower)
            return f"Not safe as it stands: {', '.join(harms)}. {scope}."
        if not self.compared:
            return "No cell ran in both, so nothing can be said."
        reasons = self._counted(DOUBTS, "without comparable timings", self.untimed)
        reasons += [] if self.is_complete else ["the new run was cut short"]
        return f"Not known to be safe: {', '.join(reasons)}. {scope}."

    def _counted(
        self, groups: Mapping[str, Sequence[Transition]], of_times: str, timed: int
    ) -> list[str]:
        counts = {
            words: sum(self.transitions[each] for each in members)
            for words, members in groups.items()
        }
        counts[of_times] = timed if self.slower_fails else 0
        return [f"{number} {words}" for words, number in counts.items() if number]
