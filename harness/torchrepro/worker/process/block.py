"""Watching a block of code in the process that runs it, as a notebook's cell."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping

from torchrepro.shared.logs import watch_log
from torchrepro.worker.process.watched import WatchedProcess
from torchrepro.worker.watch.steps import StepsDone


def refuse_if_watched() -> None:
    if watch_log.FOLDER_VARIABLE in os.environ:
        raise RuntimeError("torchrepro is already watching this process")


@contextlib.contextmanager
def watched(
    folder: str, settings: watch_log.Settings, variables: Mapping[str, str]
) -> Iterator[None]:
    """`variables` are for the processes that the block starts. A limit leaves the block quietly."""
    import torch  # noqa: F401

    with contextlib.ExitStack() as undo:
        for name, value in variables.items():
            undo.callback(_restore, name, os.environ.get(name))
            os.environ[name] = value
        process = WatchedProcess.of_a_block(folder, settings)
        error: BaseException | None = None
        try:
            process.start()
            yield
        except StepsDone:
            pass
        except BaseException as raised:
            error = raised
            raise
        finally:
            process.end(error)


def _restore(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
