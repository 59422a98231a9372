"""`torchrepro dashboard`: results files in, a static site out."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from torchrepro.cli import options
from torchrepro.features.dashboard import names, site
from torchrepro.features.dashboard.publishing.pages import SiteOptions
from torchrepro.model import text
from torchrepro.model.errors import Exit


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--results",
        action="append",
        type=Path,
        metavar="DIR",
        help="a folder of runs, with its subfolders; repeats (default: results)",
    )
    parser.add_argument(
        "--cases",
        action="append",
        default=[],
        metavar="PATH",
        help="a file or folder of your own cases, to publish their source; repeats",
    )
    add_site(parser)


def add_site(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default="site", metavar="DIR", help="the site's folder (default: site)")
    add("--title", default=SiteOptions.title, help="the site's name")
    add("--url", type=_url, help="where the site is served, for the feed and the badges")
    add(
        "--stale-after",
        type=options.positive,
        default=SiteOptions.stale_days,
        metavar="DAYS",
        help="mark a stack whose last run is older (default: 3)",
    )


def main(arguments: argparse.Namespace) -> int:
    publish(arguments, arguments.results or [Path("results")], arguments.cases)
    return Exit.OK


def publish(arguments: argparse.Namespace, results: Sequence[Path], cases: Sequence[str]) -> None:
    looks = SiteOptions(arguments.title, arguments.url, arguments.stale_after)
    overview = site.build(results, arguments.out, looks, cases)
    for each in overview.damaged:
        options.say(f"torchrepro: warning: {each.path} is left out: {each.cause}")
    rows = [
        [status.name, status.hardware, "; ".join([status.summary, *status.doubts])]
        for status in overview.stacks
    ]
    print(*text.table(rows), text.printable(f"site: {arguments.out / 'index.html'}"), sep="\n")


def _url(word: str) -> str:
    if not names.web_link(word):
        raise argparse.ArgumentTypeError(f"{word!r} does not start with http:// or https://")
    return word.rstrip("/") + "/"
