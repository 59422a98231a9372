"""Every file of the site, from its templates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from torchrepro import __version__
from torchrepro.features.dashboard import (
    case_pages,
    event_groups,
    exports,
    feed,
    histories,
    names,
    states,
)
from torchrepro.features.dashboard.case_pages import CasePage
from torchrepro.features.dashboard.event_groups import EventGroup
from torchrepro.features.dashboard.events import EventKind
from torchrepro.features.dashboard.output import File
from torchrepro.features.dashboard.overview import Overview
from torchrepro.features.dashboard.states import State, Verdict
from torchrepro.model import text
from torchrepro.model.records import main_versions

_HERE = Path(__file__).parent
_RECENT = timedelta(days=7)
_SECTIONS = {
    "Newly broke": (
        EventKind.BROKE,
        EventKind.CHANGED,
        EventKind.FOUND,
        EventKind.FLAKY,
        EventKind.LOST,
    ),
    "Got fixed": (EventKind.FIXED,),
    "Judged differently": (EventKind.REJUDGED,),
    "Slowed down": (EventKind.SLOWER,),
    "Slow once": (EventKind.SLOW_ONCE,),
}


@dataclass(frozen=True)
class Options:
    title: str = "PyTorch compatibility"
    url: str | None = None
    """Where the site will be served, for the feed's links and the badges' snippets."""
    stale_days: float = 3.0


def render(overview: Overview, cases: Mapping[str, CasePage], options: Options) -> Iterator[File]:
    groups = event_groups.gather(overview)
    environment = _environment(overview=overview, cases=cases, options=options)

    def page(name: str, template: str | None = None, **values: object) -> File:
        root = "../" * name.count("/")
        return name, environment.get_template(template or name).render(root=root, **values)

    verdicts = Counter(status.verdict for status in overview.stacks)
    sections = _sections(overview, groups)
    if not sections["Judged differently"]:
        del sections["Judged differently"]
    yield page("index.html", once=sections.pop("Slow once"), sections=sections, verdicts=verdicts)
    yield page("matrix.html")
    yield page("compare.html")
    yield page("changes.html", groups=groups)
    yield page("feed.xml", entries=feed.entries(overview, groups), id=feed.urn(options.title))
    for status in overview.stacks:
        own = [group for group in groups if group.status is status]
        results = [r for d in cases.values() for r in d.results.values() if r.status is status]
        yield page(
            f"stacks/{status.slug}.html", "stack.html", status=status, groups=own, results=results
        )
    timelines = {status: exports.timeline(status) for status in overview.stacks}
    for name, case in cases.items():
        yield page(f"cases/{names.slug(name)}.html", "case.html", case=case)
        yield f"data/timings/{names.slug(name)}.js", exports.timings(case, timelines)
    for badge in feed.badges(overview):
        yield page(f"badges/{badge.name}.svg", "badge.svg", badge=badge)
    yield "data/overview.js", exports.matrix(overview, cases)
    yield from exports.tables(overview, cases, groups)
    for path in sorted((_HERE / "static").rglob("*")):
        if path.is_file():
            yield path.relative_to(_HERE).as_posix(), path.read_bytes()


def _sections(overview: Overview, groups: Sequence[EventGroup]) -> dict[str, list[EventGroup]]:
    """What happened in the last week of results and still holds."""
    recent = [
        group
        for group in groups
        if overview.updated
        and overview.updated - group.run.when <= _RECENT
        and not group.first.undone
    ]
    return {
        title: [group for group in recent if group.first.kind in kinds]
        for title, kinds in _SECTIONS.items()
    }


def _environment(overview: Overview, **shared: object) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: names.shown(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        shared,
        overview=overview,
        # This changes with the results, so that a browser never pairs a new page with old data.
        edition=feed.urn(__version__, str(overview.updated), *_extent(overview))[-8:],
        State=State,
        Verdict=Verdict,
        anchor=case_pages.anchor,
        state_of=states.state_of,
        software=histories.software,
        main_versions=main_versions,
    )
    environment.filters.update(
        slug=names.slug,
        web_link=names.web_link,
        seconds=text.seconds,
        size=text.size,
        counted=text.counted,
        highlighted=_highlighted,
    )
    return environment


def _extent(overview: Overview) -> list[str]:
    return [f"{len(status.history.runs)} {status.counts}" for status in overview.stacks]


def _highlighted(code: str) -> Markup:
    return Markup(pygments.highlight(names.shown(code), PythonLexer(), HtmlFormatter(nowrap=True)))
