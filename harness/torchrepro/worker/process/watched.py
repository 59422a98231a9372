"""The life of a watched process, from Python's start to its end. It imports no torch itself."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys
import threading
import traceback
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

from torchrepro.shared import codec
from torchrepro.shared.logs import watch_log
from torchrepro.worker.process import stopping
from torchrepro.worker.watch import guard, imports, log, places
from torchrepro.worker.watch.blind_spots.children import Children
from torchrepro.worker.watch.log import Log
from torchrepro.worker.watch.steps import StepsDone

if TYPE_CHECKING:
    from torchrepro.worker.watch.watch import Watch

_BLOCK = "block"


def main() -> None:
    folder = os.environ.get(watch_log.FOLDER_VARIABLE)
    if not folder:
        return
    try:
        with open(os.path.join(folder, watch_log.SETTINGS_FILE), "rb") as file:
            settings = codec.decode(watch_log.Settings, json.load(file))
        WatchedProcess(folder, settings, is_main=_is_first(folder)).follow_to_the_end()
    except OSError:  # The disk is full, or a daemon has outlived the run and its folder.
        log.mark_as_cut_short(folder)


def _is_first(folder: str) -> bool:
    """A program that replaces itself by `exec` is still the first."""
    link = os.path.join(folder, watch_log.FIRST)
    with contextlib.suppress(FileExistsError):
        os.symlink(str(os.getpid()), link)
    return os.readlink(link) == str(os.getpid())


class WatchedProcess:
    def __init__(self, folder: str, settings: watch_log.Settings, *, is_main: bool) -> None:
        self._settings = settings
        self._log = Log(folder, is_main=is_main)
        self._watch: Watch | None = None
        self._has_ended = self._was_stopped = False
        self._block: tuple[int, int] | None = None
        """The process and the thread that run it."""
        self._undo = contextlib.ExitStack()
        self._ending = threading.RLock()
        Children(self._log, settings.root, self._undo).follow()
        self._follow_threads()
        os.register_at_fork(after_in_child=self._forked)

    @classmethod
    def of_a_block(cls, folder: str, settings: watch_log.Settings) -> WatchedProcess:
        """For a process that is running already. The caller starts it and ends it."""
        found = cls(folder, settings, is_main=_is_first(folder))
        with contextlib.suppress(FileExistsError):
            os.symlink(".", os.path.join(folder, _BLOCK))
        found._block = (os.getpid(), threading.get_ident())
        imports.after_import("multiprocessing.process", found._follow_workers)
        return found

    def follow_to_the_end(self) -> None:
        if self._log.is_main and not stopping.is_of_the_program(os.getppid(), self._log.folder):
            from torchrepro.worker.process import descendants

            descendants.die_with_parent()
        self._log.note_fatal_signals()
        imports.after_import("torch", self._start_for_good)
        imports.after_import("multiprocessing.process", self._follow_workers)
        show = sys.excepthook

        def show_plainly(kind: Any, error: BaseException, _: Any) -> None:
            places.hide_own_frames(error)
            show(kind, error, error.__traceback__)

        sys.excepthook = show_plainly
        atexit.register(self._exiting)
        leave = os._exit

        def end_and_leave(status: int) -> NoReturn:
            guard.attempt("os._exit", self.end, None, status)
            leave(status)

        os._exit = end_and_leave

    def start(self) -> None:
        """Once torch has loaded."""
        try:
            from torchrepro.worker.watch.watch import Watch

            self._watch = Watch(self._log, self._settings, self._stop)
            self._watch.start(is_block=self._block is not None)
        except Exception:
            self._log.write(watch_log.WatchFailed(traceback.format_exc()))

    def end(self, error: BaseException | None, status: int = 0) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        if self._block:  # A whole program may yet end its workers, as Python exits.
            self._undo.close()
            workers = sys.modules.get("multiprocessing.process")
            for each in workers.active_children() if workers else ():
                if each.daemon:  # Such as a DataLoader's, which outlives the block.
                    self._log.write(watch_log.Dismissed(each.pid))
        interrupted = isinstance(error, KeyboardInterrupt)
        failure = None
        if error is not None and not isinstance(error, (KeyboardInterrupt, SystemExit)):
            failure = places.Places(self._settings.root).failure(error)
        elif self._was_stopped and not self._block and (count := stopping.failed_tests()):
            failure = watch_log.Failure(f"{count} of its tests had failed")
        ended = watch_log.Ended(failure, interrupted, self._was_stopped, status=status)
        if self._watch is None:
            self._log.write(ended)
            return
        self._watch.stop()
        if error is not None:
            self._watch.raised(error)
        regions = self._watch.regions
        self._log.write(replace(ended, steps=regions.step, watched_steps=regions.watched_steps))
        try:
            self._watch.close(interrupted=interrupted)
        except KeyboardInterrupt:
            pass
        except Exception:
            self._log.write(watch_log.WatchFailed(traceback.format_exc()))

    def _stop(self) -> None:
        """A block is only left, and only by the thread that runs it."""
        if self._block == (os.getpid(), threading.get_ident()):
            self._was_stopped = True
            raise StepsDone
        if _is_under_a_block(self._log.folder) or stopping.is_loading_data():
            return
        with self._ending:  # Other threads wait here for the end.
            self._was_stopped = True
            self.end(None)
            stopping.end_all(self._log)

    def _follow_threads(self) -> None:
        """The hook is wrapped where each thread calls it, since a program may set its own."""
        make = threading._make_invoke_excepthook  # type: ignore[attr-defined]

        def noting() -> Any:
            invoke = make()

            def note_and_invoke(thread: threading.Thread) -> None:
                error = sys.exc_info()[1]
                if isinstance(error, Exception) and not self._has_ended:
                    failure = places.Places(self._settings.root).failure(error)
                    self._log.write(watch_log.ThreadRaised(failure))
                invoke(thread)

            return note_and_invoke

        threading._make_invoke_excepthook = noting  # type: ignore[attr-defined]
        self._undo.callback(setattr, threading, "_make_invoke_excepthook", make)

    def _start_for_good(self) -> None:
        self.start()
        # The last handler runs first, and torch's own removes the operators defined in Python.
        atexit.register(self._exiting)

    def _exiting(self) -> None:
        self.end(getattr(sys, "last_value", None) if _is_uncaught() else None)

    def _follow_workers(self) -> None:
        """A worker of `multiprocessing` prints its exception itself, and skips `atexit`."""
        kind = sys.modules["multiprocessing.process"].BaseProcess
        bootstrap = kind._bootstrap

        def run_and_end(process: Any, *args: Any, **kwargs: Any) -> Any:
            run = process.run

            def run_and_note() -> None:
                try:
                    run()
                except BaseException as error:
                    places.hide_own_frames(error)
                    self.end(error, _status_of(error))
                    raise
                self.end(None)

            process.run = run_and_note
            return bootstrap(process, *args, **kwargs)

        kind._bootstrap = run_and_end

    def _forked(self) -> None:
        if self._has_ended:
            return
        self._ending = threading.RLock()
        try:
            self._log.forked()
        except OSError:
            log.mark_as_cut_short(self._log.folder)
        if self._watch is not None:
            self._watch.forked()


def _is_under_a_block(folder: str) -> bool:
    return os.path.lexists(os.path.join(folder, _BLOCK))


def _status_of(error: BaseException) -> int:
    code = error.code if isinstance(error, SystemExit) else 1
    return code or 0 if code is None or isinstance(code, int) else 1


def _is_uncaught() -> bool:
    """pytest sets `sys.last_value` too, for a debugger, but then the traceback starts deeper."""
    entry = getattr(sys, "last_traceback", None)
    return entry is None or entry.tb_frame.f_back is None
