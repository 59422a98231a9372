"""Keeping the watch in the processes that a program starts, and noting how they end.

It needs no torch, as a launcher may never import it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.logs import watch_log
from torchrepro.worker.watch import callers, guard, imports, places
from torchrepro.worker.watch.log import Log

__tracebackhide__ = True

_STARTUP = os.path.join(callers.PACKAGE, "worker", "startup")
_PYTHON = re.compile(r"python[\d.]*")
_SKIPS_THE_WATCH = re.compile(r"-[bBdiOPqRsuvx]*[EIS]\w*")
_REPLACES_THE_PATH = re.compile(r"PYTHONPATH=(?!.*(PYTHONPATH|startup))")
_ENV_OF_POPEN = 6
"""Its position in `Popen._execute_child`, after `self`."""


class Children:
    def __init__(self, log: Log, root: str, undo: contextlib.ExitStack) -> None:
        self._log, self._places, self._undo = log, places.Places(root), undo

    def follow(self) -> None:
        self._around(os, "putenv", self._putenv)
        self._around(os, "unsetenv", self._unsetenv)
        self._around(os, "system", self._system)
        self._around(os, "execv", self._exec)
        self._around(os, "execve", self._exec)
        self._around(os, "kill", self._kill)
        self._around(os, "waitpid", self._waitpid)
        self._undo.callback(imports.after_import("subprocess", self._follow_subprocess))

    def _around(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return guard.guarded(name, around, original, *args, **kwargs)

        setattr(owner, name, stand_in)
        self._undo.callback(setattr, owner, name, original)

    def _follow_subprocess(self) -> None:
        popen = sys.modules["subprocess"].Popen
        self._around(popen, "_execute_child", self._popen)
        self._around(popen, "_handle_exitstatus", self._reaped)

    def _watched(self, variables: Mapping[Any, Any]) -> dict[str, str]:
        found = {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}
        paths = list(filter(None, found.get("PYTHONPATH", "").split(os.pathsep)))
        if _STARTUP not in paths[:1]:  # Another `sitecustomize` before ours would hide it.
            found["PYTHONPATH"] = os.pathsep.join([_STARTUP, *paths])
        return {watch_log.FOLDER_VARIABLE: self._log.folder, **found}

    def _putenv(self, original: Any, name: Any, value: Any) -> None:
        """Only children read these values. `os.environ` keeps the program's own."""
        original(name, self._watched({name: value})[os.fsdecode(name)])

    def _unsetenv(self, original: Any, name: Any) -> None:
        kept = self._watched({}).get(os.fsdecode(name))
        if kept is None:
            original(name)
        else:
            os.putenv(name, kept)

    def _system(self, original: Any, command: Any) -> Any:
        self._inspect(command)
        return original(command)

    def _exec(self, original: Any, path: Any, argv: Any, *env: Any) -> None:
        self._inspect(argv)
        if os.access(path, os.X_OK):  # `execvp` tries each folder of PATH.
            self._log.write(watch_log.Dismissed(os.getpid()))
        original(path, argv, *map(self._watched, env))

    def _popen(self, original: Any, popen: Any, *args: Any) -> None:
        given = list(args)
        self._inspect(given[0])
        if given[_ENV_OF_POPEN] is not None:
            given[_ENV_OF_POPEN] = self._watched(given[_ENV_OF_POPEN])
        original(popen, *given)

    def _inspect(self, command: Any) -> None:
        """Names a Python that its command line keeps the watch out of."""
        parts = command if isinstance(command, (list, tuple)) else [command]
        words = [word for part in map(os.fsdecode, parts) for word in _words(part)]
        for at, word in enumerate(words):
            if _is_python(word) and _runs_unwatched(words, at):
                place = self._places.of(places.stack(sys._getframe()))
                self._log.write(
                    watch_log.Unseen("python", Unchecked(Reason.UNWATCHED_PROCESS), place)
                )

    def _kill(self, original: Any, pid: int, number: int) -> None:
        if number and pid != os.getpid():
            self._log.write(watch_log.Dismissed(pid))
        original(pid, number)

    def _waitpid(self, original: Any, pid: int, options: int) -> Any:
        ended, status = original(pid, options)
        self._note_signal(ended, status)
        return ended, status

    def _reaped(self, original: Any, popen: Any, status: int, *rest: Any, **named: Any) -> None:
        original(popen, status, *rest, **named)
        self._note_signal(popen.pid, status)

    def _note_signal(self, pid: int, status: int) -> None:
        """The child's own note is lost where pytest or torchrun has taken over `faulthandler`."""
        if pid and os.WIFSIGNALED(status) and os.WTERMSIG(status) in watch_log.FATAL_SIGNALS:
            self._log.note_crash_of(pid, signal.strsignal(os.WTERMSIG(status)) or "")


def _words(part: str) -> list[str]:
    with contextlib.suppress(ValueError):
        return shlex.split(part)
    return [part]


def _is_python(word: str) -> bool:
    """A compiler's command line names Python's folder of headers, alone or in an option."""
    is_program = not word.startswith("-") and not os.path.isdir(word)
    return is_program and bool(_PYTHON.fullmatch(os.path.basename(word)))


def _runs_unwatched(words: list[str], python: int) -> bool:
    """Tools ask an isolated Python many a question that has nothing to do with torch."""
    rest = words[python + 1 :]
    options = rest[: next((at for at, word in enumerate(rest) if word[:1] != "-"), len(rest))]
    is_hidden = any(map(_SKIPS_THE_WATCH.fullmatch, options))
    is_hidden |= any(map(_REPLACES_THE_PATH.match, words[:python]))
    is_inline = any(each.endswith("c") for each in options)
    return is_hidden and (any("torch" in each for each in rest) if is_inline else options != rest)
