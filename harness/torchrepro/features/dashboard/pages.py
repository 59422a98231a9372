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
from torchrepro.features.dashboard import dossiers as cases
from torchrepro.features.dashboard import exports, feed, names, news, states, tracks
from torchrepro.features.dashboard.board import Board
from torchrepro.features.dashboard.changes import Kind
from torchrepro.features.dashboard.dossiers import Dossier
from torchrepro.features.dashboard.news import Item
from torchrepro.features.dashboard.output import File
from torchrepro.features.dashboard.states import State, Verdict
from torchrepro.model import text

_HERE = Path(__file__).parent
_RECENT = timedelta(days=7)
_SECTIONS = {
    "Newly broke": (Kind.BROKE, Kind.CHANGED, Kind.FOUND, Kind.FLAKY, Kind.LOST),
    "Got fixed": (Kind.FIXED,),
    "Slowed down": (Kind.SLOWER,),
    "Slow once": (Kind.SLOW_ONCE,),
}


@dataclass(frozen=True)
class Options:
    title: str = "PyTorch compatibility"
    url: str | None = None
    """Where the site will be served, for the feed's links and the badges' snippets."""
    stale_days: float = 3.0


def render(board: Board, dossiers: Mapping[str, Dossier], options: Options) -> Iterator[File]:
    items = news.items(board)
    environment = _environment(board=board, dossiers=dossiers, options=options)

    def page(name: str, template: str | None = None, **values: object) -> File:
        root = "../" * name.count("/")
        return name, environment.get_template(template or name).render(root=root, **values)

    verdicts = Counter(column.verdict for column in board.columns)
    sections = _sections(board, items)
    yield page("index.html", once=sections.pop("Slow once"), sections=sections, verdicts=verdicts)
    yield page("matrix.html")
    yield page("compare.html")
    yield page("changes.html", items=items)
    yield page("feed.xml", entries=feed.entries(board, items), id=feed.urn(options.title))
    for column in board.columns:
        own = [item for item in items if item.column is column]
        results = [r for d in dossiers.values() for r in d.results.values() if r.column is column]
        yield page(f"stacks/{column.slug}.html", "stack.html", c=column, items=own, results=results)
    timelines = {column: exports.timeline(column) for column in board.columns}
    for name, dossier in dossiers.items():
        yield page(f"cases/{names.slug(name)}.html", "case.html", case=dossier)
        yield f"data/timings/{names.slug(name)}.js", exports.timings(dossier, timelines)
    for badge in feed.badges(board):
        yield page(f"badges/{badge.name}.svg", "badge.svg", badge=badge)
    yield "data/overview.js", exports.overview(board, dossiers)
    yield from exports.tables(board, dossiers, items)
    for path in sorted((_HERE / "static").rglob("*")):
        if path.is_file():
            yield path.relative_to(_HERE).as_posix(), path.read_bytes()


def _sections(board: Board, items: Sequence[Item]) -> dict[str, list[Item]]:
    """What happened in the last week of results and still holds."""
    recent = [
        item
        for item in items
        if board.updated and board.updated - item.run.when <= _RECENT and not item.first.undone
    ]
    return {
        title: [item for item in recent if item.first.kind in kinds]
        for title, kinds in _SECTIONS.items()
    }


def _environment(board: Board, **shared: object) -> jinja2.Environment:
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
        board=board,
        # Changes with the results, so that a browser never pairs a new page with old data.
        edition=feed.urn(__version__, str(board.updated), *_extent(board))[-8:],
        State=State,
        Verdict=Verdict,
        anchor=cases.anchor,
        state_of=states.state_of,
        software=tracks.software,
        versions=tracks.versions,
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


def _extent(board: Board) -> list[str]:
    return [f"{len(column.track.runs)} {column.counts}" for column in board.columns]


def _highlighted(code: str) -> Markup:
    return Markup(pygments.highlight(names.shown(code), PythonLexer(), HtmlFormatter(nowrap=True)))
