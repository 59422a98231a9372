"""What an unfinished bisect has seen, so that it resumes where it was stopped."""

import contextlib
import json
import time

from torchrepro.features.bisect.results import VersionResult
from torchrepro.services import cache, files
from torchrepro.shared.codec import decode, encode

_FORMAT = 1
_KEPT_S = 7 * 86400


class SavedProgress:
    def __init__(self, question: object) -> None:
        self._path = cache.root() / "bisects" / f"{cache.digest([_FORMAT, question])}.json"
        self.seen: dict[str, VersionResult] = {}
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if time.time() - self._path.stat().st_mtime < _KEPT_S:
                stored = json.loads(self._path.read_text(encoding="utf-8"))
                self.seen = {key: decode(VersionResult, each) for key, each in stored.items()}

    def add(self, key: str, result: VersionResult) -> None:
        self.seen[key] = result
        # A version that would not install is tried again on resuming: the network may be back.
        lasting = {key: each for key, each in self.seen.items() if not each.problem}
        with contextlib.suppress(OSError):
            files.replace_text(self._path, json.dumps(encode(lasting)))

    def discard(self) -> None:
        self.seen = {}
        with contextlib.suppress(OSError):
            self._path.unlink()
