"""`with torchrepro.capture(...)`: recording a block of code in the process that runs it."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from torchrepro.features.capture import crash_watcher, reading, session
from torchrepro.services.programs import watching
from torchrepro.shared.logs.capture_log import CaptureSettings
from torchrepro.worker.process import block


@contextlib.contextmanager
def capture(
    out: str | os.PathLike[str],
    *,
    steps: int | None = None,
    seconds: float | None = None,
    save_tensors: bool = False,
    sync: bool = False,
) -> Iterator[None]:
    """Record the block's operator calls in the case file `out`. An exception still propagates.

    After `steps` or `seconds`, the rest of the block is skipped.
    """
    for name, limit in (("steps", steps), ("seconds", seconds)):
        if limit is not None and not limit > 0:
            raise ValueError(f"{name} is {limit!r}; it must be a number above 0")
    block.refuse_if_watched()
    path = Path(out).absolute()
    with session.prepare(path) as folder, contextlib.ExitStack() as cleanup:
        cleanup.callback(_watch(folder, path).communicate, b"alive")
        asked = CaptureSettings(steps, seconds, save_tensors, sync)
        settings = session.watch_settings(asked)
        try:
            with block.watched(
                str(folder), settings, watching.prepare(folder, settings, os.environ)
            ):
                yield
        finally:
            shown = Path(out) if Path(out).absolute() == path else path
            said = session.finish(reading.read(folder, asked), shown, "a notebook", sync=sync)
            print(said, file=sys.stderr)


def _watch(folder: Path, out: Path) -> subprocess.Popen[bytes]:
    roots = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, "-m", crash_watcher.__name__, str(folder), str(out)],
        stdin=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(roots)},
        start_new_session=True,  # An interrupt or a restart is sent to the kernel's whole group.
    )
