"""The interpreter under test, and the environment that it starts in."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from torchrepro.model import versions
from torchrepro.model.errors import StackError, UserError
from torchrepro.shared.messages.stacks import Stack


@dataclass(frozen=True)
class Interpreter:
    python: str = sys.executable
    env: Mapping[str, str] = field(default_factory=dict)
    """Variables set on top of this process's own."""
    torch: str | None = None
    cudnn: str | None = None
    cudnn_folder: str | None = None
    cuda: str | None = None
    """`verify` holds the loaded stack to these four."""

    @property
    def is_built(self) -> bool:
        return bool(self.torch or self.cudnn_folder)

    def verify(self, stack: Stack, cudnn_files: Sequence[str]) -> None:
        """Raise unless what was loaded is what was asked for."""
        if self.torch and not versions.matches(Version(self.torch).base_version, stack.torch):
            raise StackError(f"torch {self.torch} was asked for, but {stack.torch} loads")
        if not self.cudnn_folder:
            return
        ours = {str(path.resolve()) for path in Path(self.cudnn_folder).iterdir()}
        strangers = [path for path in cudnn_files if path not in ours]
        problem = None
        if not stack.cudnn:
            problem = f"torch {stack.torch} was built without cuDNN"
        elif self.cuda and not versions.matches(self.cuda, stack.cuda or "0"):
            problem = f"it is for CUDA {self.cuda}; run `torchrepro env build --refresh` on it"
        elif strangers or not cudnn_files:
            problem = f"torch loads {strangers[0] if strangers else 'a copy linked into itself'}"
        elif self.cudnn and not versions.matches(self.cudnn, stack.cudnn):
            problem = f"{self.cudnn} was asked for, but {stack.cudnn} loads"
        if problem:
            raise StackError(f"the cuDNN overlay did not take: {problem}")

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
        return cls(os.path.abspath(found))  # Resolving the link would leave the venv.

    def environment(self) -> dict[str, str]:
        variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        variables.pop("PYTHONOPTIMIZE", None)  # It would strip a step's asserts.
        if self.python != sys.executable:
            variables.pop("PYTHONHOME", None)
            entries = variables.pop("PYTHONPATH", "").split(os.pathsep)
            # A torch on PYTHONPATH would be tested in place of the interpreter's own.
            if kept := [each for each in entries if each and not Path(each, "torch").exists()]:
                variables["PYTHONPATH"] = os.pathsep.join(kept)
        variables.setdefault("KINETO_LOG_LEVEL", "6")  # This silences the profiler.
        return {**variables, **self.env}
