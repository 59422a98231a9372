"""A process's own view of some folders, in which what it writes goes elsewhere.

The process gets a mount namespace, and an overlay on each folder. So the kernel redirects every
write, from Python, C++ or a shell, and paths stay what they are. Both sides import this module.
"""

from __future__ import annotations

import ctypes
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

VARIABLE = "TORCHREPRO_VIEW"
"""It hands a view, as JSON, to a child of the fork server."""

# These four are from the kernel's sched.h and mount.h.
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECEIVE_ONLY = 0x1000, 0x80000 | 0x4000
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class FolderView:
    cwd: str
    scratch: str = ""
    """Where the writes go."""
    folders: tuple[str, ...] = ()
    inner: tuple[str, ...] = ()
    """The mounts beneath `folders`, the outer ones first."""
    shared: tuple[str, ...] = ()
    """Folders that keep what is written to them, even within `folders`."""

    def enter(self) -> None:
        """Only a process with one thread can, so this comes straight after a fork."""
        if self.folders:
            self._cover(is_privileged=_leave_namespace())
        os.chdir(self.cwd)

    def _cover(self, *, is_privileged: bool) -> None:
        # An overlay hides what lies beneath it, so these are reached through descriptors.
        held = {e: os.open(e, os.O_PATH) for e in {self.scratch, *self.inner, *self.shared}}
        paths = {name: Path(f"/proc/self/fd/{number}") for name, number in held.items()}
        for number, folder in enumerate([*self.folders, *self.inner]):
            lower = paths.get(folder, Path("."))  # The options could not hold a comma or a colon.
            if lower.is_dir():
                os.chdir(folder)
                own = paths[self.scratch] / str(number)
                _overlay(folder, lower, own, is_privileged=is_privileged)
            else:
                shutil.copy(lower, folder)
        for folder in self.shared:
            _mount(paths[folder], folder, flags=_BIND)
        for number in held.values():
            os.close(number)


def _leave_namespace() -> bool:
    """Whether the process had that right by itself. If not, it takes a user namespace too."""
    user, group = os.geteuid(), os.getegid()
    is_privileged = not _libc.unshare(_NEW_MOUNTS)
    if not is_privileged:
        _checked(_libc.unshare(_NEW_USERS | _NEW_MOUNTS), "a user namespace")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", "/", flags=_RECEIVE_ONLY)
    return is_privileged


def _overlay(folder: str, lower: Path, own: Path, *, is_privileged: bool) -> None:
    def mount(*options: str) -> None:
        for name in ("upper", "work"):
            (own / name).mkdir()
        shutil.copymode(lower, own / "upper")
        layers = f"lowerdir={lower}", f"upperdir={own}/upper", f"workdir={own}/work"
        _mount("overlay", folder, ",".join([*layers, *options]))

    own.mkdir()
    try:  # `volatile` spares the disk a sync as the run ends.
        mount("volatile", "redirect_dir=on" if is_privileged else "userxattr")
    except OSError:  # The temporary folder may lie on NFS or an overlay, where no upper layer can.
        _mount("tmpfs", own)
        mount(*([] if is_privileged else ["userxattr"]))


def _mount(source: str | Path, target: str | Path, options: str = "", flags: int = 0) -> None:
    """`source` is a kind of file system, or for a bind a folder."""
    names = map(os.fsencode, (source, target, source))
    done = _libc.mount(*names, ctypes.c_ulong(flags), options.encode())
    _checked(done, f"a private mount on {target}")


def _checked(result: int, what: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)
