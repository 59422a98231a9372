"""Options that several verbs share."""

import argparse
import json
import sys
from pathlib import Path

from torchrepro.model import text
from torchrepro.model.running.run_options import RUN_OPTIONS, words
from torchrepro.services import stack_names
from torchrepro.services.execution import machine
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.stack_names import StackName

CASE_HELP = "a bundled case's name, a file, a folder or a pytest id"
RUN_HELP = "a results file, the start of a run's id, latest, or latest~1 for the one before"


def add_run_options(parser: argparse._ActionsContainer, *names: str) -> None:
    for name in names:
        keywords = RUN_OPTIONS[name].keywords()
        if RUN_OPTIONS[name].kind is float:
            keywords["type"] = positive
        parser.add_argument(f"--{name}", **keywords)


def add_cases(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"{CASE_HELP} (default: all bundled)"
    )


def add_failing_case(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("case", metavar="CASE", help=f"{CASE_HELP}; its first failing cell is used")
    add_stack(parser)
    add_run_options(parser, "mode", "timeout")


def add_stack(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser.add_mutually_exclusive_group(), "python", "env")


def add_stacks(group: argparse._ActionsContainer) -> None:
    """`stacks` gets a `StackName` for each, in the order in which they were typed."""
    for flag, metavar, read, what in (
        ("--python", "PATH", lambda word: StackName(python=word), "an interpreter"),
        ("--env", "NAME", lambda word: StackName(environment=word), "an environment"),
    ):
        group.add_argument(
            flag, dest="stacks", action="append", type=read, metavar=metavar, help=what
        )


def add_packages(parser: argparse.ArgumentParser) -> None:
    """`packages` gets the requirements of both options."""
    from torchrepro.services import environments

    for flag, metavar, read, what in (
        ("--with", "REQUIREMENT", lambda word: [environments.requirement(word)], "a package"),
        ("--with-requirements", "FILE", environments.requirements_in, "a file of packages"),
    ):
        words = f"{what} to lay beside each torch; repeated"
        parser.add_argument(
            flag,
            dest="packages",
            action="extend",
            default=[],
            type=read,
            metavar=metavar,
            help=words,
        )


def add_copy_folder(parser: argparse.ArgumentParser) -> None:
    words = "run in copies of the working folder, where user namespaces are not allowed"
    parser.add_argument("--copy-folder", action="store_true", help=words)


def add_findings_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("findings"),
        metavar="DIR",
        help="the folder for case files (default: findings)",
    )


def add_results(parser: argparse.ArgumentParser) -> None:
    keywords = {**RUN_OPTIONS["results"].keywords(), "type": Path, "default": Path("results")}
    parser.add_argument("--results", **keywords)


def add_workers(parser: argparse._ActionsContainer) -> None:
    words = "how many cells run at once, or auto (default: 1)"
    parser.add_argument("-n", type=_workers, metavar="N", help=words)


def add_forms(parser: argparse.ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--markdown", action="store_true", help="print Markdown for a pull request")


def parse_with_command(parser: argparse.ArgumentParser, given: list[str]) -> argparse.Namespace:
    """What follows `--` is the command's, a second `--` included."""
    at = given.index("--") if "--" in given else len(given)
    arguments = parser.parse_args(given[:at])
    arguments.command += given[at if arguments.command else at + 1 :]
    return arguments


def stack_words(arguments: argparse.Namespace) -> list[str]:
    return StackName(arguments.python, arguments.env).words


def typed(arguments: argparse.Namespace, *names: str, prefix: str = "--") -> list[str]:
    """These options of a run, and pytest's `-n`, `-k` and `-m`, as words of a command line."""
    given = vars(arguments)
    found = [word for name in names for word in words(prefix + name, given[name.replace("-", "_")])]
    return found + [f"-{name}={given[name]}" for name in "nkm" if given[name]]


def interpreter(arguments: argparse.Namespace) -> Interpreter:
    return stack_names.interpreter(StackName(arguments.python, arguments.env), say)


def say(line: str) -> None:
    """Progress goes to stderr, which leaves stdout to the answer."""
    print(text.printable(line), file=sys.stderr, flush=True)


def print_json(answer: object) -> None:
    print(json.dumps(machine.redactor().answer(answer), indent=2))


def print_markdown(page: str) -> None:
    print(machine.redactor().answer(page))


def positive(word: str) -> float:
    try:
        if 0 < float(word) < float("inf"):
            return float(word)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{word!r} is not a number above 0")


def _workers(word: str) -> str:
    """As pytest-xdist's `-n` takes it."""
    if word not in ("auto", "logical") and not word.isdecimal():
        raise argparse.ArgumentTypeError(f"{word!r} is neither a whole number nor auto")
    return word


def count(word: str) -> int:
    if not word.isdecimal() or not int(word):
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number above 0")
    return int(word)
