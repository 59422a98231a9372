"""Holding the program's signal handlers back while the watch works. It needs no torch.

Python runs a handler wherever the main thread happens to be. Inside the judge, one would save a
checkpoint under the judge's flags, and an error that it raises would be taken for the judge's.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import sys
from typing import Any

from torchrepro.worker.watch import guard

__tracebackhide__ = True


class _Patient:
    def __init__(self, handler: Any) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: Any) -> None:
        if guard.would_catch(frame):
            guard.thread.held_back.append(functools.partial(self.handler, number, frame))
        else:
            self.handler(number, frame)


def hold_back(undo: contextlib.ExitStack) -> None:
    native = sys.modules["_signal"]
    install, installed = native.signal, native.getsignal

    def change_all(change: Any) -> None:
        for number in signal.valid_signals():
            if (handler := change(installed(number))) is not installed(number):
                with contextlib.suppress(ValueError):  # Only the main thread may.
                    install(number, handler)

    change_all(_patient)
    undo.callback(change_all, _plain)
    undo.callback(vars(native).update, signal=install, getsignal=installed)
    vars(native).update(
        signal=lambda number, handler: _plain(install(number, _patient(handler))),
        getsignal=lambda number: _plain(installed(number)),
    )


def _patient(handler: Any) -> Any:
    """Ctrl-C is not kept waiting: nothing in the watch catches a `KeyboardInterrupt`."""
    waits = callable(handler) and handler is not signal.default_int_handler
    return _Patient(handler) if waits else handler


def _plain(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Patient) else handler
