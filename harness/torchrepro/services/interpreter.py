"""The interpreter under test, and the environment that it starts in."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torchrepro.model.errors import UserError


@dataclass(frozen=True)
class Interpreter:
    python: str = sys.executable
    env: Mapping[str, str] = field(default_factory=dict)
    """Variables set on top of this process's own."""

    @classmethod
    def named(cls, python: str | None) -> Interpreter:
        """From `--python`: a program, a name on PATH, or an environment's folder."""
        if python is None:
            return cls()
        given = Path(python).expanduser()
        found = shutil.which(given / "bin" / "python" if given.is_dir() else python)
        found = found or shutil.which(given)
        if found is None:
            raise UserError(f"{python}: no such interpreter")
        return cls(os.path.abspath(found))  # Not resolved: a venv's python is a link out of it.

    def environment(self) -> dict[str, str]:
        variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        variables.pop("PYTHONOPTIMIZE", None)  # It would strip a step's asserts.
        if self.python != sys.executable:
            variables.pop("PYTHONHOME", None)
            entries = variables.pop("PYTHONPATH", "").split(os.pathsep)
            # A torch on PYTHONPATH would be tested in place of the interpreter's own.
            if kept := [each for each in entries if each and not Path(each, "torch").exists()]:
                variables["PYTHONPATH"] = os.pathsep.join(kept)
        variables.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler's own chatter.
        return {**variables, **self.env}
