"""A stack as a user names it, and its interpreter."""

from __future__ import annotations

from dataclasses import dataclass

from torchrepro.model.text import Progress
from torchrepro.services.interpreter import Interpreter


@dataclass(frozen=True)
class StackName:
    """What `--python` or `--env` was given."""

    python: str | None = None
    environment: str | None = None

    def __str__(self) -> str:
        return self.environment or self.python or ""


def interpreter(name: StackName, say: Progress) -> Interpreter:
    """An environment is built if it is not there yet."""
    if name.environment is None:
        return Interpreter.named(name.python)
    from torchrepro.services import environments

    return environments.prepare(environments.find(name.environment), say)
