"""Every file of the site, from its templates."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from torchrepro import __version__
from torchrepro.features.dashboard import names
from torchrepro.features.dashboard.history import histories, states
from torchrepro.features.dashboard.history.events import EventKind
from torchrepro.features.dashboard.history.overview import Overview, StackStatus
from torchrepro.features.dashboard.history.states import CellState, StackVerdict
from torchrepro.features.dashboard.publishing import exports, script_data
from torchrepro.features.dashboard.publishing.output import File
from torchrepro.features.dashboard.topics import (
    event_groups,
    feed,
    results,
    upgrades,
)
from torchrepro.features.dashboard.topics.content import Content
from torchrepro.model import text
from torchrepro.model.cells.records import main_versions

_ASSETS = Path(__file__).parents[1]
_SECTIONS = {
    "Newly broke": (
        EventKind.BROKE,
        EventKind.CHANGED,
        EventKind.FOUND,
        EventKind.FLAKY,
        EventKind.LOST,
    ),
    "Got fixed": (EventKind.FIXED,),
    "Slowed down": (EventKind.SLOWER,),
}
_BADGE_COLOURS = {
    StackVerdict.AS_EXPECTED: "#1a7f37",
    StackVerdict.FAILING: "#c62828",
    StackVerdict.FLAKY: "#7c3aad",
    StackVerdict.RETIRED: "#59636e",
}


@dataclass(frozen=True)
class SiteOptions:
    title: str = "PyTorch compatibility"
    url: str | None = None
    """Where the site will be served, for the feed's links and the badges' snippets."""
    stale_days: float = 3.0


def render(content: Content, options: SiteOptions) -> Iterator[File]:
    overview = content.overview
    environment = _environment(overview, content=content, cases=content.cases, options=options)

    def page(name: str, template: str | None = None, **values: object) -> File:
        root = "../" * name.count("/")
        return name, environment.get_template(template or name).render(root=root, **values)

    yield page(
        "index.html",
        sections={title: content.last_week(*kinds) for title, kinds in _SECTIONS.items()},
        once=content.last_week(EventKind.SLOW_ONCE),
        verdicts=Counter(status.verdict for status in overview.stacks),
    )
    for name in ("faults", "matrix", "compare", "changes", "fuzz"):
        yield page(f"{name}.html")
    yield page(
        "feed.xml",
        entries=feed.of_stacks(content.entries, content.upgrades),
        id=feed.urn(options.title),
    )
    by_stack = defaultdict(list)
    for name, case in content.cases.items():
        fault = content.picture.faults.get(name)
        yield page(f"cases/{names.slug(name)}.html", "case.html", case=case, fault=fault)
        for result in case.results.values():
            by_stack[result.status].append(result)
    for status in overview.stacks:
        yield page(
            f"stacks/{status.slug}.html",
            "stack.html",
            status=status,
            groups=[group for group in content.groups if group.status is status],
            results=by_stack[status],
            previous=upgrades.previous(status, overview.stacks),
            newer=upgrades.newer(status, overview.stacks),
        )
        yield page(f"badges/{status.slug}.svg", "badge.svg", badge=_badge(status.title, status))
    for name in dict.fromkeys(status.name for status in overview.stacks):
        # An environment's badge shows its worst hardware, which its page lists first.
        own = [each for each in overview.stacks if each.name == name]
        own.sort(key=lambda each: list(StackVerdict).index(each.verdict))
        label = own[0].title if len(own) > 1 else name
        yield page(f"badges/{names.slug(name)}.svg", "badge.svg", badge=_badge(label, own[0]))
        yield page(f"environments/{names.slug(name)}.html", "environment.html", stacks=own)
    for cause in content.fuzz_causes:
        yield f"fuzz/{cause.file_name}", names.shown(cause.finding.source)
    yield from script_data.files(content)
    yield from exports.tables(content)
    for path in sorted((_ASSETS / "static").rglob("*")):
        if path.is_file():
            yield path.relative_to(_ASSETS).as_posix(), path.read_bytes()


def _environment(overview: Overview, **shared: object) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS / "templates"),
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
        State=CellState,
        StackVerdict=StackVerdict,
        COUNTED=states.COUNTED,
        TABLES=exports.TABLES,
        anchor=results.anchor,
        tally=event_groups.tally,
        release_name=upgrades.release_name,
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


@functools.lru_cache(maxsize=1 << 10)
def _highlighted(code: str) -> Markup:
    return Markup(pygments.highlight(names.shown(code), PythonLexer(), HtmlFormatter(nowrap=True)))


def _badge(label: str, status: StackStatus) -> dict[str, str]:
    """An image cannot tell that it has gone stale, so it gives its date."""
    return {
        "label": names.shown(label)[:80],
        "message": status.summary + (f" \u00b7 {status.when:%Y-%m-%d}" if status.when else ""),
        "colour": _BADGE_COLOURS.get(status.verdict, "#8a5a00"),
    }
