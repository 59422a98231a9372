"""Running a user's script as Python would, with the recorder on from when it imports torch.

torch is not imported first: a script may set CUDA_VISIBLE_DEVICES or OMP_NUM_THREADS above it.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import importlib.machinery
import importlib.util
import json
import os
import runpy
import signal
import sys
import types
from collections.abc import Callable
from typing import Any

import torchrepro
from torchrepro.calls import CaptureSettings
from torchrepro.worker.process import descendants

_PACKAGE = os.path.dirname(torchrepro.__file__) + os.sep
_kept: list[Any] = []
"""The first `__main__`, whose frame is still running."""


class _AfterTorch:
    """An import hook that calls `then` once torch has loaded."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then
        self._searching = False

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_record(module: types.ModuleType) -> None:
                load(module)
                if module.__name__ == "torch":
                    sys.meta_path.remove(self)
                    self._then()

            spec.loader.exec_module = load_and_record  # type: ignore[method-assign]
        return spec


def main(folder: str, settings: str, *command: str) -> None:
    descendants.die_with_parent()
    recorders = []

    def start() -> None:
        from torchrepro.worker.ops.call_recorder import CallRecorder

        recorders.append(CallRecorder(folder, CaptureSettings(**json.loads(settings))))
        recording = contextlib.ExitStack()
        recording.enter_context(recorders[0].recording())
        atexit.register(recording.close)  # The script's threads may outlive its last line.

    if "torch" in sys.modules:
        start()
    else:
        sys.meta_path.insert(0, _AfterTorch(start))
    try:
        _run(list(command))
    except BaseException as error:
        for recorder in recorders:
            recorder.ended(error)
        if isinstance(error, SystemExit):
            raise
        if type(error).__module__ != "torchrepro.worker.ops.step_limit":
            _die_of(error)


def _run(command: list[str]) -> None:
    _kept.append(sys.modules["__main__"])
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    is_module = command[0] == "-m"
    if not getattr(sys.flags, "safe_path", False):
        here = os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0]))
        sys.path.insert(0, here)
    if is_module:
        sys.argv = ["-m", *command[2:]]
        runpy._run_module_as_main(command[1])  # type: ignore[attr-defined]
        return
    sys.argv = command
    path = module.__file__ = os.path.abspath(command[0])
    module.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(module))


def _die_of(error: BaseException) -> None:
    """With the traceback and the status that Python itself would give."""
    chain: list[BaseException | None] = [error]
    for each in chain:
        if each is not None:
            each.__traceback__ = _without_own_frames(each.__traceback__)
            chain += [link for link in (each.__cause__, each.__context__) if link not in chain]
    sys.excepthook(type(error), error, error.__traceback__)
    if isinstance(error, KeyboardInterrupt):
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    sys.exit(1)


def _without_own_frames(entry: types.TracebackType | None) -> types.TracebackType | None:
    kept = []
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            kept.append(entry)
        entry = entry.tb_next
    for outer, inner in zip(kept, [*kept[1:], None]):
        outer.tb_next = inner
    return kept[0] if kept else None
