"""`torchrepro env`: list, build and prune environments."""

import argparse
import time

from torchrepro.cli import options
from torchrepro.model import text
from torchrepro.model.errors import Exit, UserError
from torchrepro.services import cache, environments
from torchrepro.services.environments import lookup
from torchrepro.services.execution.runner import Runner

parse = argparse.ArgumentParser.parse_args


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    listing = actions.add_parser("list", help="the environments, ladders, and builds with sizes")
    listing.add_argument("--json", action="store_true", help="print JSON")
    build = actions.add_parser("build", help="build environments now, and verify them")
    build.add_argument("names", nargs="+", metavar="NAME", help="a name or a file")
    build.add_argument("--refresh", action="store_true", help="look for newer releases that fit")
    prune = actions.add_parser("prune", help="remove builds that no process is using")
    prune.add_argument("--unused-for", type=options.positive, metavar="DAYS", help="only these")
    prune.add_argument("--dry-run", action="store_true", help="only say what would go")


def main(arguments: argparse.Namespace) -> int:
    return {"list": _list, "build": _build, "prune": _prune}[arguments.action](arguments)


def _list(arguments: argparse.Namespace) -> Exit:
    status = Exit.OK
    described: dict[str, dict[str, str]] = {"environments": {}, "ladders": {}}
    for group, subfolder in (("environments", ""), ("ladders", "ladders")):
        for name, path in environments.listed(subfolder).items():
            try:
                described[group][name] = lookup.read(path).description or ""
            except UserError as error:
                options.say(f"torchrepro: {error}")
                status = Exit.USAGE
    builds = [(entry, entry.size()) for entry in cache.entries()]
    if arguments.json:
        listed = [
            {"title": each.title, "ready": each.ready, "bytes": size, "path": str(each.folder)}
            for each, size in builds
        ]
        options.print_json({**described, "builds": listed})
        return status
    for group, found in described.items():
        print(group.capitalize(), *text.table(list(found.items()), "  "), "", sep="\n")
    rows = [[each.title, text.size(size), _age(each)] for each, size in builds]
    total = text.size(sum(size for _, size in builds))
    print(text.printable(f"Builds in {cache.root()}: {total}"), *text.table(rows, "  "), sep="\n")
    return status


def _age(entry: cache.Build) -> str:
    days = int((time.time() - entry.last_used) / 86400)
    used = f"used {text.counted(days, 'day')} ago" if days else "used today"
    return used if entry.ready else "unfinished"


def _build(arguments: argparse.Namespace) -> Exit:
    status = Exit.OK
    for environment in [environments.find(name) for name in arguments.names]:
        try:
            interpreter = environments.prepare(environment, options.say, refresh=arguments.refresh)
            with Runner(interpreter) as runner:
                print(text.printable(f"{environment.name}: {runner.stack.lines()[0]}"))
        except UserError as error:
            options.say(f"torchrepro: {environment.name}: {error}")
            status = error.status
    return status


def _prune(arguments: argparse.Namespace) -> Exit:
    oldest_kept = time.time() - (arguments.unused_for or 0) * 86400
    entries = [each for each in cache.entries() if not each.ready or each.last_used <= oldest_kept]
    for entry in entries:
        what = text.printable(f"{entry.title}, {text.size(entry.size())}")
        if arguments.dry_run:
            print(f"would remove {what}")
        else:
            print(f"removed {what}" if cache.remove(entry) else f"kept {what}: it is in use")
    if not entries:
        print("Nothing to remove.")
    return Exit.OK
