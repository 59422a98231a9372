"""The life of a watched process, from Python's start to its end. It imports no torch itself."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys
import traceback
from typing import TYPE_CHECKING, Any

from torchrepro.shared import codec
from torchrepro.shared.logs import watch_log
from torchrepro.worker.watch import imports, places
from torchrepro.worker.watch.log import Log

if TYPE_CHECKING:
    from torchrepro.worker.watch.watch import Watch


def main() -> None:
    folder = os.environ.get(watch_log.FOLDER_VARIABLE)
    if not folder:
        return
    with contextlib.suppress(OSError):  # A daemon may outlive the run, and its folder.
        with open(os.path.join(folder, watch_log.SETTINGS_FILE), "rb") as file:
            settings = codec.decode(watch_log.Settings, json.load(file))
        WatchedProcess(folder, settings, is_main=_is_first(folder)).follow_to_the_end()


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
        self._has_ended = False
        os.register_at_fork(after_in_child=self._forked)

    @classmethod
    def of_a_block(cls, folder: str, settings: watch_log.Settings) -> WatchedProcess:
        """For a process that is running already. The caller starts it and ends it."""
        found = cls(folder, settings, is_main=_is_first(folder))
        imports.after_import("multiprocessing.process", found._follow_workers)
        return found

    def follow_to_the_end(self) -> None:
        if self._log.is_main:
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

    def start(self) -> None:
        """Once torch has loaded."""
        try:
            from torchrepro.worker.watch.watch import Watch

            self._watch = Watch(self._log, self._settings)
            self._watch.start()
        except Exception:
            self._log.write(watch_log.WatchFailed(traceback.format_exc()))

    def end(self, error: BaseException | None) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        interrupted = isinstance(error, KeyboardInterrupt)
        failure = None
        if error is not None and not isinstance(error, (KeyboardInterrupt, SystemExit)):
            failure = places.Places(self._settings.root).failure(error)
        if self._watch is None:
            self._log.write(watch_log.Ended(failure, interrupted))
            return
        self._watch.stop()
        if error is not None:
            self._watch.raised(error)
        regions = self._watch.regions
        self._log.write(
            watch_log.Ended(
                failure, interrupted, regions.was_stopped, regions.step, regions.watched_steps
            )
        )
        try:
            self._watch.close(interrupted=interrupted)
        except KeyboardInterrupt:
            pass
        except Exception:
            self._log.write(watch_log.WatchFailed(traceback.format_exc()))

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
                    self.end(error)
                    raise
                self.end(None)

            process.run = run_and_note
            return bootstrap(process, *args, **kwargs)

        kind._bootstrap = run_and_end

    def _forked(self) -> None:
        if self._has_ended:
            return
        with contextlib.suppress(OSError):
            self._log.forked()
        if self._watch is not None:
            self._watch.forked()


def _is_uncaught() -> bool:
    """pytest sets `sys.last_value` too, for a debugger, but then the traceback starts deeper."""
    entry = getattr(sys, "last_traceback", None)
    return entry is None or entry.tb_frame.f_back is None
