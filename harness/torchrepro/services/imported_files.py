"""Whether the files that a result's code imported are still what they were.

A record holds only a key. The paths stay in the cache, since records get published.
"""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

from torchrepro.services import cache, files
from torchrepro.shared.messages.progress import Imported


def remember(digests: Mapping[str, str], case: str = "") -> str | None:
    """The key. `case` is the path of the file that imported them: a copy has other neighbours."""
    if not digests:
        return None
    key = cache.digest([case, digests])
    with contextlib.suppress(OSError):  # The result then counts as outdated.
        if not _path(key).exists():
            files.replace_text(_path(key), json.dumps(list(digests)))
    return key


def are_unchanged(key: str | None, case: str = "") -> bool:
    if key is None:
        return True
    try:
        paths = json.loads(_path(key).read_bytes())
        return key == cache.digest([case, {each: Imported.digest(each) for each in paths}])
    except (OSError, ValueError, TypeError):
        return False


def _path(key: str) -> Path:
    return cache.root() / "imports" / cache.digest(key)
