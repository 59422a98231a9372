"""Attempts that left no run. `latest` meets them, so that it never names an older run instead."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from torchrepro.model.environments import name_of
from torchrepro.model.errors import UserError
from torchrepro.services import files
from torchrepro.services.execution import machine
from torchrepro.services.hashing import digest

PATTERN = "unstarted-*.json"
_FORMAT = 1
_MOST_CHARACTERS = 2000


@dataclass(frozen=True)
class Attempt:
    """An attempt to run on the stack that `--env` or `--python` names, or else on this one."""

    results: Path
    environment: str | None = None
    python: str | None = None

    @property
    def path(self) -> Path:
        """Each stack has one file, so a retry replaces the attempt before it."""
        name = self.environment and name_of(self.environment)
        return self.results / PATTERN.replace("*", digest([name, self.python]))

    def record_failure(self, why: str) -> None:
        if not self.results.is_dir():  # There is no older run to be mistaken for this one.
            return
        document = {
            "format": _FORMAT,
            "started": datetime.now(timezone.utc).isoformat(),
            "message": machine.redactor([self.results]).text(why)[:_MOST_CHARACTERS],
        }
        with contextlib.suppress(OSError):  # The attempt's own error matters more.
            files.replace_text(self.path, json.dumps(document) + "\n")

    def forget_failure(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """The attempt counts as failed until its run begins, so that even a kill leaves a trace."""
        self.record_failure("it has not reached its first cell")
        try:
            yield
        except UserError as error:
            self.record_failure(str(error))
            raise


def stored(path: Path, key: str) -> str:
    """An attempt's `started` or `message`. It is empty if the file is damaged."""
    try:
        return str(json.loads(files.read_text(path, 1 << 20))[key])
    except (UserError, ValueError, LookupError, TypeError, RecursionError):
        return ""
