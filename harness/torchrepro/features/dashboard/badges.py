"""A stack's state as an image for a README."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torchrepro.features.dashboard import names
from torchrepro.features.dashboard.overview import Overview, StackStatus
from torchrepro.features.dashboard.states import StackVerdict

_COLOURS = {
    StackVerdict.AS_EXPECTED: "#1a7f37",
    StackVerdict.FAILING: "#c62828",
    StackVerdict.FLAKY: "#7c3aad",
    StackVerdict.RETIRED: "#59636e",
}


@dataclass(frozen=True)
class Badge:
    name: str
    label: str
    message: str
    colour: str


def of_site(overview: Overview) -> Iterator[Badge]:
    """An environment's badge shows the worst of its present hardware. Each stack has one too."""
    by_name = defaultdict(list)
    for status in overview.stacks:
        by_name[status.name].append(status)
        yield _badge(status.slug, status.title, status)
    for name, statuses in by_name.items():
        worst = min(statuses, key=lambda each: list(StackVerdict).index(each.verdict))
        yield _badge(names.slug(name), name, worst)


def _badge(name: str, label: str, status: StackStatus) -> Badge:
    message = status.summary
    if status.when:  # An image cannot tell that it has gone stale, so it gives its date.
        message += f" \u00b7 {status.when:%Y-%m-%d}"
    return Badge(name, names.shown(label)[:60], message, _COLOURS.get(status.verdict, "#8a5a00"))
