"""File locks. The kernel drops them with their holder, so a killed run leaves none behind."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from torchrepro.model.errors import UserError
from torchrepro.services import files


@contextlib.contextmanager
def locked(path: Path, *, shared: bool = False) -> Iterator[IO[str]]:
    with contextlib.ExitStack() as held:
        try:
            file = held.enter_context(path.open("a"))
            fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        except FileNotFoundError:
            raise  # The folder is gone, which a caller may be able to mend.
        except OSError as error:
            raise UserError(f"{path}: cannot be locked for writing: {error.strerror}") from None
        yield file


@contextlib.contextmanager
def rewriting(path: Path) -> Iterator[None]:
    """Lock a file that its writers replace by renaming. It is made if it is missing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with locked(path) as file:
            # The holder before us may have put a new file under the name.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield
                return


def take(path: Path, held: contextlib.ExitStack) -> bool:
    """Lock a file until `held` closes, unless another process has it."""
    with contextlib.ExitStack() as unless_taken, contextlib.suppress(BlockingIOError):
        fcntl.flock(unless_taken.enter_context(path.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        held.enter_context(unless_taken.pop_all())
        return True
    return False


def is_held(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def private_folder(path: Path) -> Path:
    """Make a folder in a shared place, and refuse one that someone else made."""
    with files.explained(path, "cannot be made"):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if path.lstat().st_uid != os.getuid():
            raise UserError(f"{path}: belongs to another user")
    return path


def machine_folder() -> Path:
    """Where all of a user's runs on this machine meet, whatever their TMPDIR."""
    if chosen := os.environ.get("TORCHREPRO_LOCKS"):
        return private_folder(Path(chosen))
    root = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return private_folder(Path(root, f"torchrepro-locks-{os.getuid()}"))


def ensure_writable() -> None:
    folder = machine_folder()
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"{folder}: locks cannot be written there: {error.strerror}. "
            "Set TORCHREPRO_LOCKS to a folder of your own"
        ) from None
