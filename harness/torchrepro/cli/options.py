"""Options that several verbs share."""

from __future__ import annotations

import argparse

from torchrepro.services.interpreter import Interpreter

CASE_HELP = "a bundled case's name, a file, a folder or a pytest id"


def add_stack(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--python", metavar="PATH", help="the interpreter to test; it needs only torch"
    )


def interpreter(arguments: argparse.Namespace) -> Interpreter:
    return Interpreter.named(arguments.python)


def add_modes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mode",
        action="append",
        default=[],
        help="a mode, or cpu or cuda for that device's default modes; repeats",
    )


def positive(word: str) -> float:
    try:
        if 0 < float(word) < float("inf"):
            return float(word)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{word!r} is not a number above 0")
