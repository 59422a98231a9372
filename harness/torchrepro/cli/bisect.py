"""`torchrepro bisect`: the version that broke, fixed or slowed a case or a command."""

import argparse
import dataclasses
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from torchrepro.cli import options
from torchrepro.features.bisect import report
from torchrepro.features.bisect.bisector import bisect
from torchrepro.features.bisect.trials import BisectRequest, versions_between
from torchrepro.model.cells import modes
from torchrepro.model.cells.cell_ids import Selector
from torchrepro.model.environments import Environment, Source
from torchrepro.model.errors import Exit, UserError
from torchrepro.model.programs import commands
from torchrepro.model.programs.commands import Command
from torchrepro.services import case_files, catalog, environments
from torchrepro.services.execution.runner import Settings
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.programs import commands as command_files


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.usage = "%(prog)s CASE [options]\n       %(prog)s [options] -- COMMAND..."
    parser.epilog = f"COMMAND is {commands.FORMS}."
    add("case", nargs="?", metavar="CASE", help="a bundled case's name, a file or a pytest id")
    for flag, read in (("--python", _interpreter), ("--env", environments.find)):
        text = "repeated, oldest first; or once, as the base of a range"
        add(
            flag,
            dest="stacks",
            action="append",
            default=[],
            type=read,
            metavar=flag[2:].upper(),
            help=text,
        )
    over = parser.add_mutually_exclusive_group().add_argument
    over("--torch", metavar="A..B", help="every torch release from A to B")
    over("--cudnn", metavar="A..B", help="every cuDNN release from A to B, under one torch")
    over(
        "--package",
        nargs=2,
        metavar=("NAME", "A..B"),
        help="every release of a package from A to B, under one torch",
    )
    over("--ladder", metavar="NAME", help="a ladder, by name or file")
    add("--conda", action="store_true", help="take --torch from conda-forge's CPU builds")
    options.add_packages(parser)
    options.add_copy_folder(parser)
    options.add_run_options(parser, "mode")
    add(
        "--slower",
        type=options.positive,
        metavar="RATIO",
        help="follow a change of this many times in time",
    )
    add(
        "--repeat",
        type=options.count,
        metavar="N",
        help="tries on each version (default: 1, or 12 if flaky)",
    )
    add("--scan", action="store_true", help="try every version, for a bug that came and went")
    add("--restart", action="store_true", help="forget an unfinished bisect of the same kind")
    add("--timeout", type=options.positive, metavar="S", help="the limit for a step, or a command")
    add("--seed", type=int, default=0, metavar="N", help="the seed of every input (default: 0)")
    add("--json", action="store_true", help="print JSON")


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    own, command = commands.split(words)
    return parser.parse_args(own, argparse.Namespace(words=words, command=command))


def main(arguments: argparse.Namespace) -> int:
    if arguments.slower is not None and arguments.slower <= 1:
        raise UserError("--slower takes a ratio above 1, such as 1.5")
    subject, selector = _subject(arguments)
    modes.select(arguments.mode)
    rungs = _rungs(arguments)
    options.say(f"{len(rungs)} versions, from {rungs[0].name} to {rungs[-1].name}")
    request = BisectRequest(
        subject,
        tuple(rungs),
        selector,
        arguments.mode,
        Settings(timeout=arguments.timeout, seed=arguments.seed),
        packages=tuple(arguments.packages),
        copies_folder=arguments.copy_folder,
        **{name: getattr(arguments, name) for name in ("slower", "repeat", "scan", "restart")},
    )
    found = bisect(request, options.say)
    if arguments.json:
        options.print_json(report.for_json(found))
    else:
        again = shlex.join(["torchrepro", "bisect", *arguments.words])
        options.print_markdown(report.for_markdown(found, again))
    return Exit.OK if any(flip.confirmed for flip in found.flips) else Exit.UNKNOWN


def _subject(arguments: argparse.Namespace) -> tuple[Path | Command, Selector | None]:
    case, words = arguments.case, arguments.command
    sets_flags = bool(arguments.mode or arguments.seed)
    if case is None and words and len(words) == 1 and (sets_flags or _is_case(words[0])):
        case, words = words[0], None  # Here `--` only ends the options.
    if case is not None and words:
        raise UserError(f"{case}: give either a CASE or -- COMMAND, not both")
    if case is None and words is None:
        raise UserError("say what to follow: a CASE, or -- COMMAND")
    if case is not None and command_files.is_pytest_id(case):
        case, words = None, ["pytest", case]
    if case is None:
        if sets_flags:
            raise UserError("--mode and --seed go with a case; a command or a test sets its own")
        return command_files.read(words), None
    (target,) = catalog.resolve([case])
    if target.path.is_dir():
        raise UserError(f"{case}: bisect follows one case, not a folder")
    return target.path, target.selector


def _is_case(word: str) -> bool:
    path = Path(word.partition("::")[0])
    if os.path.isfile(path):
        return "::" in word or case_files.is_case_file(path)
    return "::" in word or Selector.parse(word).case in catalog.bundled()


def _interpreter(python: str) -> Environment:
    return Environment(python, interpreter=Interpreter.named(python).python)


def _rungs(arguments: argparse.Namespace) -> Sequence[Environment]:
    stacks: list[Environment] = arguments.stacks
    if arguments.conda and not arguments.torch:
        raise UserError("--conda goes with --torch A..B")
    if not (arguments.torch or arguments.cudnn or arguments.package or arguments.ladder):
        if len(stacks) < 2:
            raise UserError(
                "say what to search: --python or --env twice or more, --torch A..B, "
                "--cudnn A..B, --package NAME A..B or --ladder NAME"
            )
        if len({each.name for each in stacks}) < len(stacks):
            raise UserError("two of the stacks have one name; name each once")
        return stacks
    if len(stacks) > (0 if arguments.ladder else 1):
        raise UserError("a range takes one --python or --env as its base, and a ladder takes none")
    if arguments.ladder:
        return environments.find_ladder(arguments.ladder)
    base = stacks[0] if stacks else Environment("current")
    if arguments.package:
        package, span = arguments.package
        return environments.releases(base, package, span, arguments.packages, options.say)
    if arguments.conda:
        base = dataclasses.replace(base, source=Source.CONDA)
    part, words = ("torch", arguments.torch) if arguments.torch else ("cudnn", arguments.cudnn)
    return versions_between(base, part, words, options.say)
