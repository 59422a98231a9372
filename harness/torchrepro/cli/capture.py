"""`torchrepro capture`: a script's operator calls as a case file."""

import argparse
import contextlib
import os
import resource
import signal
import sys
from pathlib import Path

from torchrepro.cli import options
from torchrepro.features.capture import session
from torchrepro.model.errors import Exit, UserError
from torchrepro.model.programs import commands
from torchrepro.shared.logs.capture_log import CaptureSettings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "torchrepro capture --out FILE [options] -- (script.py | -m module) [args]"
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="FILE", help="the case file to write")
    options.add_stack(parser)
    add("--steps", type=options.count, metavar="N", help="stop the script after this many steps")
    add("--seconds", type=options.positive, metavar="S", help="or this long after it imports torch")
    add("--save-tensors", action="store_true", help="save the failing call's tensors; slow")
    add("--sync", action="store_true", help="wait for the GPU round every call, not only new ones")
    add("command", nargs=argparse.REMAINDER, help="the script or -m module, with its own arguments")


parse = options.parse_with_command


def main(arguments: argparse.Namespace) -> int:
    command, out = arguments.command, arguments.out
    _check(command, out)
    interpreter = options.interpreter(arguments)
    settings = CaptureSettings(
        arguments.steps, arguments.seconds, arguments.save_tensors, arguments.sync
    )
    with session.prepare(out) as folder:
        parsed = commands.parse(["python", *command])
        recording, status = session.record(interpreter, parsed, folder, settings)
        program = f"-m {command[1]}" if command[0] == "-m" else Path(command[0]).name
        stack = options.stack_words(arguments)
        said = session.finish(recording, out, program, sync=settings.sync, stack=stack)
    print(said, file=sys.stderr, flush=True)
    if status < 0:  # Die as the script did, without a core file of this process.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    if not status and not recording.calls:
        return Exit.UNKNOWN
    return status if status >= 0 else 128 - status


def _check(command: list[str], out: Path) -> None:
    if command in ([], ["-m"]):
        raise UserError("name what to run: torchrepro capture --out FILE -- script.py [args]")
    script = Path(command[0])
    if command[0] == "-m":
        return
    if script.name.startswith(("python", "torchrun")) and script.suffix != ".py":
        raise UserError(f"{script}: name the script itself; --python chooses its interpreter")
    if not script.is_file():
        raise UserError(f"{script}: no such file")
    if not os.access(script, os.R_OK):
        raise UserError(f"{script}: cannot be read")
    if out.exists() and script.samefile(out):
        raise UserError(f"{out}: is the script itself; name another file")
