"""Running an installer: progress while it works, and one clear message if it fails."""

import re
import subprocess
import time
from collections.abc import Mapping, Sequence

from torchrepro.model.cells.redaction import without_credentials
from torchrepro.model.errors import StackError
from torchrepro.model.text import Progress

_HEARTBEAT_S = 15
_CAUSES = {
    "the disk is full": re.compile(r"No space left|Disk quota exceeded", re.IGNORECASE),
    "the package index cannot be reached; with no network, name a wheelhouse": re.compile(
        r"Failed to fetch|dns error|Connection refused|resolve host|connect to server"
        r"|Download error|not loaded|Network connectivity is disabled|network was disabled",
        re.IGNORECASE,
    ),
}


def call(
    command: Sequence[str],
    doing: str,
    say: Progress,
    *,
    env: Mapping[str, str] | None = None,
    feed: str = "",
    tolerate: str | None = None,
) -> str:
    """The command's output, which is empty if it failed with `tolerate` in its message."""
    pipe, started = subprocess.PIPE, time.monotonic()
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, text=True, errors="replace"
    ) as process:
        pending: str | None = feed
        while True:
            try:
                out, err = process.communicate(pending, timeout=_HEARTBEAT_S)
                break
            except subprocess.TimeoutExpired:
                pending = None
                say(f"  still {doing} ({time.monotonic() - started:.0f} s)")
            except BaseException:
                process.kill()
                process.wait()
                raise
    if process.returncode == 0:
        return out
    cause = next((words for words, sign in _CAUSES.items() if sign.search(err + out)), None)
    if cause is None and tolerate and tolerate in err:
        return ""
    said = [line.strip() for line in (err.strip() or out).splitlines() if line.strip()]
    detail = without_credentials("\n  ".join(said[-1:] if cause else said[-12:]))
    raise StackError(f"{doing} failed: {cause or 'the installer says'}:\n  {detail}")
