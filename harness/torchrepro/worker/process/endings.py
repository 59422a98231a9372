"""Noting how a user's command ends, in each of its processes, without changing what it does.

It is no observer, since the watch replaces parts of torch, which could change how a command ends.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import runpy
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator

from torchrepro.shared.messages import wire
from torchrepro.shared.messages.endings import ENDINGS, Ended, Frame, TorchImported
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.worker.cases import compiler_errors, script_checks
from torchrepro.worker.process.imported_files import ImportedFiles
from torchrepro.worker.watch import imports

PLUGINS = "PYTEST_PLUGINS"
_PLUGIN = "torchrepro.worker.process.pytest_endings"
_PROBE_LIMIT_S = 60
LONGEST = 4000
_FILE = os.environ.get(ENDINGS, os.devnull)


def main() -> None:
    """Called as each interpreter starts."""
    IMPORTED.add(sys.argv[0])
    imports.after_import("torch", _note_stack)
    imports.after_import("pytest", _join_pytest)
    atexit.register(_note_uncaught)


def run_main() -> None:
    """Run the command's own words here, since Python tells no hook of a SystemExit."""
    atexit.unregister(_note_uncaught)
    try:
        _run(*sys.argv[1:])
    except BaseException as error:
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            note(ending_of(error, is_main=True))
        raise


def _run(first: str, *rest: str) -> None:
    is_script = first not in ("-m", "-c")
    sys.argv = [first, *(rest if is_script else rest[1:])]
    if sys.path[0] == "" and first != "-c":
        sys.path[0] = os.path.dirname(os.path.realpath(first)) if is_script else os.getcwd()
    if is_script:
        runpy.run_path(os.path.abspath(first), run_name="__main__")
    elif first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        exec(rest[0], vars(sys.modules["__main__"]))


def note(message: object) -> None:
    """One write in append mode, so that processes do not mix their lines."""
    with contextlib.suppress(OSError), open(_FILE, "ab", buffering=0) as file:
        file.write(wire.dumps(message))


IMPORTED = ImportedFiles(note)


def _note_uncaught() -> None:
    error = getattr(sys, "last_value", None)
    if error is not None and "pytest" not in sys.modules:  # pytest keeps its last failure there.
        note(ending_of(error))


def _note_stack() -> None:
    import torch

    from torchrepro.worker.backend import probe, toolchain

    def note_gpu() -> None:
        with contextlib.suppress(Exception):
            note(probe.gpu_in_use())

    note(TorchImported(os.path.realpath(sys.prefix)))
    toolchain.find_conda()
    torch.cuda._lazy_call(note_gpu)
    with contextlib.suppress(OSError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of a fork beside NumPy's idle threads.
        os.mkdir(f"{_FILE}.probed")  # Only the first process gets past this.
        # Asking for versions starts CUDA's driver, which would then miss a CUDA_VISIBLE_DEVICES
        # that the program sets below its imports. So a fork asks.
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            signal.alarm(_PROBE_LIMIT_S)
            note(probe.probe(smoke_test=False, try_gpus=False))
        finally:
            os._exit(0)


def ending_of(error: BaseException, test: str | None = None, *, is_main: bool = False) -> Ended:
    error = script_checks.behind_exit(error)
    frames = tuple(
        Frame(os.path.abspath(name) if os.path.exists(name) else name, line or 0)
        for frame, line in traceback.walk_tb(error.__traceback__)
        for name in [frame.f_code.co_filename]
    )
    if isinstance(error, SystemExit):
        said = None if isinstance(error.code, int) else str(error.code)[:LONGEST]
        return Ended(Outcome.ERROR, test, said, frames, is_main)
    message = f"{type(error).__name__}: {error}".rstrip(": ")[:LONGEST]
    outcome = Outcome.ERROR
    if torch := sys.modules.get("torch"):
        from torchrepro.worker.cases import exceptions

        message = exceptions.describe(error, "").message
        outcome = exceptions.outcome_of(error, in_step=True)
        if script_checks.wants_cuda(message) and not torch.cuda.is_initialized():
            outcome = Outcome.SKIP
    if compiler_errors.reason_to_skip(message) not in (None, compiler_errors.DOUBLE_BACKWARD):
        outcome = Outcome.SKIP
    if any(map(_is_failed_import, _causes(error))):
        outcome = Outcome.INCONCLUSIVE
    return Ended(outcome, test, message, frames, is_main)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _is_failed_import(error: BaseException) -> bool:
    """A package that does not fit this torch raises anything at all from its top level."""
    if compiler_errors.headline(error):
        return False  # The compiler imports code that it has written itself.
    return isinstance(error, (ImportError, SyntaxError)) or any(
        frame.f_code.co_name == "<module>"
        and frame.f_globals.get("__spec__") is not None
        and frame.f_globals.get("__name__") != "__main__"
        and frame.f_code.co_filename == frame.f_globals.get("__file__")
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _join_pytest() -> None:
    os.environ[PLUGINS] = ",".join(filter(None, [os.environ.get(PLUGINS), _PLUGIN]))
