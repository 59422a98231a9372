"""Running a user's command once on a stack, out of sight, to learn how it ends."""

import contextlib
import dataclasses
import json
import os
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from torchrepro.model.errors import StackError
from torchrepro.model.programs.command_results import CommandRun
from torchrepro.model.programs.commands import Command
from torchrepro.services.execution.connection import MessageReader
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.programs import launching
from torchrepro.services.programs.workspaces import Workspace, scratch_folder
from torchrepro.shared.messages.endings import ENDINGS, Ended, GpuUsed, TorchImported
from torchrepro.shared.messages.progress import Imported
from torchrepro.shared.messages.tasks import Probed

_RUN_MAIN = "__import__('torchrepro.worker.process.endings', fromlist=['_']).run_main()"
_PYTEST_SETTINGS = ("PYTEST_ADDOPTS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD")
_KEPT_BYTES = 1 << 16
_HEARTBEAT_S = 60


@dataclass(frozen=True)
class Ran:
    run: CommandRun
    seconds: float
    probed: Probed | None
    """None if torch never loaded. Its stack names a GPU only if the command used one."""
    imported: Mapping[str, str]
    """The digests of the user's own files."""


def run(
    interpreter: Interpreter,
    command: Command,
    workspace: Workspace,
    timeout: float | None,
    say: Callable[[str], None],
) -> Ran:
    with (
        scratch_folder() as folder,
        workspace.fresh(folder) as view,
        open(folder / "output", "a+b") as output,
    ):
        endings = folder / "endings"
        endings.touch()
        started = time.monotonic()
        process = launching.start(
            interpreter,
            command,
            _variables(interpreter, endings),
            folder,
            python_words=[*command.python_options, "-c", _RUN_MAIN, *command.program_words],
            view=view,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        try:
            status = _wait(process, timeout, say)
        finally:
            _stop(process)
        seconds = time.monotonic() - started
        output.seek(max(output.seek(0, os.SEEK_END) - _KEPT_BYTES, 0))
        # The files of a copy are known by the names of the user's own.
        printed = output.read().decode(errors="replace").replace(view.cwd, os.getcwd())
        copy, own = (json.dumps(each)[1:-1].encode() for each in (view.cwd, os.getcwd()))
        messages = MessageReader().feed(endings.read_bytes().replace(copy, own))
    prefixes = {each.prefix for each in messages if isinstance(each, TorchImported)}
    if others := prefixes and prefixes - {launching.prefix(interpreter)}:
        raise StackError(f"the command picks an interpreter of its own, in {min(others)}")
    ended = tuple(each for each in messages if isinstance(each, Ended))
    probed = next((each for each in messages if isinstance(each, Probed)), None)
    gpu = next((each for each in messages if isinstance(each, GpuUsed)), None)
    if probed and gpu:
        probed = dataclasses.replace(probed, stack=dataclasses.replace(probed.stack, **vars(gpu)))
    imported = {k: v for e in messages if isinstance(e, Imported) for k, v in e.files.items()}
    return Ran(CommandRun(status, ended, printed, command.is_pytest), seconds, probed, imported)


def _variables(interpreter: Interpreter, endings: Path) -> dict[str, str]:
    variables = interpreter.environment()
    variables |= {name: os.environ[name] for name in _PYTEST_SETTINGS if name in os.environ}
    return variables | {
        "PYTHONPATH": launching.leading(launching.STARTUP, variables.get("PYTHONPATH")),
        "TORCHREPRO_ENTRY": "endings",
        ENDINGS: str(endings),
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",  # Otherwise the last line of the output is not the last printed.
        "NO_COLOR": "1",
    }


def _wait(
    process: subprocess.Popen[bytes], timeout: float | None, say: Callable[[str], None]
) -> int | None:
    waited = 0.0
    while timeout is None or waited < timeout:
        spell = min(_HEARTBEAT_S, timeout - waited) if timeout else _HEARTBEAT_S
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(spell)
        waited += spell
        if timeout is None:
            say(f"  still running ({waited:.0f} s); to follow a hang, give --timeout")
    return None


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With its descendants, since torchrun gives each rank a session of its own."""
    if process.poll() is not None:
        return
    family = []
    with contextlib.suppress(psutil.Error):
        family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for each in family:
        with contextlib.suppress(psutil.Error):
            each.kill()
    process.wait()
