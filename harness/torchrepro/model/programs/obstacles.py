"""Bad ends that say nothing of a stack or a program."""

import errno
import re
import signal
from collections.abc import Collection

from torchrepro.model.programs.watched_runs import Ending

_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP, -signal.SIGINT)
_NO_SUCH_COMMAND = 127
"""A shell's status."""
# A module that a package has lost, such as torch._six, has a dot in its name.
_NOT_INSTALLED = re.compile(
    r"No module named '?(\w+)(?![\w.])|No package metadata was found for (\S+)"
)


def obstacle(ending: Ending, lacking: Collection[str] = ()) -> str | None:
    """Why a bad end is not its stack's doing. Only one stack has the `lacking` packages."""
    if ending.status in _FROM_OUTSIDE:
        return f"it {ending.words}, as by a scheduler or for want of memory"
    failure, hint = ending.failure, "; --with adds a package"
    if failure is None:
        return f"a command is missing{hint}" if ending.status == _NO_SUCH_COMMAND else None
    kind, _, said = failure.message.partition(":")
    if kind == "OSError" and f"[Errno {errno.EOVERFLOW}]" in said:  # So an overlay refuses.
        return "it writes to what another user or group owns; pass --copy-folder"
    if kind not in ("ImportError", "ModuleNotFoundError", "PackageNotFoundError"):
        return None
    if found := _NOT_INSTALLED.search(failure.message + failure.traceback):
        return f"{found[1] or found[2]} is missing{hint}"
    # A library may look for a package before it imports it, and then name it in its own words.
    words = set(re.findall(r"[a-z\d-]+", said.lower().replace("_", "-")))
    return next((f"{each} is missing{hint}" for each in lacking if each in words), None)
