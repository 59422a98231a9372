"""The command line. Each verb is a module with `configure(parser)` and `main(arguments)`."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from torchrepro import __version__

VERBS = {
    "check": "run your own program, and check every operator that it calls",
    "run": "run cases in every mode, and record the results",
    "list": "list the cases",
    "advisories": "list the known faults of a torch or cuDNN release",
    "doctor": "show the stack and what is wrong with it, or explain an error",
    "compare": "show what changed between two runs",
    "accept": "write a run's failures as your own expectations",
    "env": "list, build and prune environments",
    "bisect": "find the version that broke, fixed or slowed a case or a command",
    "nightly": "run the suite on every listed environment, then rebuild the dashboard",
    "dashboard": "write the compatibility dashboard, a static site",
    "fuzz": "look for faults that nobody has reported, by varying layouts and sizes",
    "capture": "record a script's operator calls as a case",
    "shrink": "find the smallest form of a failing case, and the ways round it",
    "export": "write a failing case as a standalone script and a bug report",
}


def main(argv: Sequence[str] | None = None) -> int:
    # The name `list` is the verb's module here, once that has been imported.
    words = [*(sys.argv[1:] if argv is None else argv)]
    if not words or words[0].startswith("-"):
        parser = _overview()
        parser.parse_args(words)
        parser.print_help()
        return 2
    # Only the chosen verb is imported, which keeps `--help` quick.
    from torchrepro.model import text
    from torchrepro.model.errors import Exit, UserError
    from torchrepro.shared.suggestions import unknown

    if isinstance(sys.stdout, io.TextIOWrapper):
        # Users' text may hold characters that the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    verb, *rest = words
    try:
        if verb not in VERBS:
            raise UserError(unknown("command", verb, VERBS))
        if os.name != "posix":
            raise UserError("Windows is not supported; run it under WSL")
        module = import_module(f"torchrepro.cli.{verb}")
        parser = argparse.ArgumentParser(prog=f"torchrepro {verb}", description=VERBS[verb])
        module.configure(parser)
        parse = getattr(module, "parse", argparse.ArgumentParser.parse_intermixed_args)
        return int(module.main(parse(parser, rest)))
    except UserError as error:
        print(f"torchrepro: {text.printable(str(error))}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        print("torchrepro: interrupted", file=sys.stderr)
        return Exit.INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.UNKNOWN
    except OSError as error:  # Status 1 would blame the stack for a full disk, say.
        where = f"{error.filename}: " if error.filename else ""
        print(text.printable(f"torchrepro: {where}{error.strerror or error}"), file=sys.stderr)
        return Exit.UNKNOWN


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchrepro",
        usage="torchrepro COMMAND [options]",
        description="Find faults of PyTorch and cuDNN, in a suite of bug reports or your own run.",
        epilog="commands:\n" + "\n".join(f"  {verb:12}{what}" for verb, what in VERBS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"torchrepro {__version__}")
    return parser
