"""Writing a site into a folder that may hold a user's own files."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from torchrepro.model import migrations
from torchrepro.model.errors import UserError
from torchrepro.services import locks
from torchrepro.services.files import explained

MANIFEST = ".torchrepro-site.json"
_FORMAT = 1
_LOCK = ".torchrepro-lock"
_DRAFT = ".torchrepro-draft"
_REFUSAL = "the site cannot be written there"
File = tuple[str, str | bytes]


@contextlib.contextmanager
def claimed(out: Path) -> Iterator[None]:
    """One build at a time, from reading to writing, so that the last has the newest results."""
    with contextlib.ExitStack() as held:
        with explained(out, _REFUSAL):
            out.mkdir(parents=True, exist_ok=True)
            held.enter_context(locks.locked(out / _LOCK))
        yield


def check(out: Path) -> None:
    """Refuse now a folder that `write` would refuse after a night's work."""
    _check_place(out, "index.html", _owned(out))


def write(out: Path, files: Iterable[File]) -> None:
    """Nothing of the last site is touched until every new file lies ready on the same disk."""
    owned, draft = _owned(out), out / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    try:
        written = []
        for name, content in files:
            _check_place(out, name, owned)
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content.encode() if isinstance(content, str) else content)
            written.append(name)
        for folder in {(out / name).parent for name in written}:
            folder.mkdir(parents=True, exist_ok=True)
        _record(out, owned.union(written))  # First, so that a kill leaves no file unaccounted for.
        for name in sorted(written, key=lambda each: each.endswith(".html")):
            os.replace(draft / name, out / name)
        for name in owned.difference(written):
            if _is_inside(out, name) and (out / name).is_file():
                (out / name).unlink()
        _record(out, set(written))
    except OSError as error:
        raise UserError(f"{out}: {_REFUSAL}: {error.strerror}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _check_place(out: Path, name: str, owned: set[str]) -> None:
    path = out / name
    if not _is_inside(out, name):
        raise UserError(f"{path}: a link leads it out of the site; choose another --out")
    if os.path.lexists(path) and (name not in owned or path.is_dir()):
        raise UserError(f"{path}: torchrepro did not write it; move it, or choose another --out")


def _is_inside(out: Path, name: str) -> bool:
    path = PurePosixPath(name)
    plain = not path.is_absolute() and ".." not in path.parts and "\0" not in name
    return plain and not any((out / each).is_symlink() for each in path.parents[:-1])


def _owned(out: Path) -> set[str]:
    try:
        document = migrations.readable(json.loads((out / MANIFEST).read_bytes()), _FORMAT)
        return set(map(str, document["files"]))
    except FileNotFoundError:
        return set()
    except (LookupError, TypeError, ValueError):
        raise UserError(
            f"{out / MANIFEST}: damaged, or from a newer torchrepro, so the site's files cannot be "
            "told from yours; choose another --out"
        ) from None


def _record(out: Path, names: set[str]) -> None:
    draft = out / _DRAFT / MANIFEST
    draft.write_text(json.dumps({"format": _FORMAT, "files": sorted(names)}, indent=0) + "\n")
    os.replace(draft, out / MANIFEST)
