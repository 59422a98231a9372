"""A stack as a user names it, and its interpreter."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchrepro.model.environments import Environment
from torchrepro.model.running.run_options import words
from torchrepro.model.text import Progress
from torchrepro.services.interpreter import Interpreter


@dataclass(frozen=True)
class StackName:
    """What `--python` or `--env` was given."""

    python: str | None = None
    environment: str | None = None

    @property
    def words(self) -> list[str]:
        """The options that keep a suggested command on the same stack."""
        return [*words("--python", self.python), *words("--env", self.environment)]

    def __str__(self) -> str:
        return self.environment or self.python or ""


def interpreter(name: StackName, say: Progress, packages: Sequence[str] = ()) -> Interpreter:
    """An environment is built if it is not there yet."""
    if name.environment is None and not packages:
        return Interpreter.named(name.python)
    from torchrepro.services import environments

    if name.environment is None:
        found, base = Environment(name.python or "current"), Interpreter.named(name.python)
    else:
        base = environments.prepare(found := environments.find(name.environment), say)
    return environments.with_packages(base, found, packages, say)
