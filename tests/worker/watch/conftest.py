import json
import subprocess

import pytest

from support import Project
from torchrepro.services import stack_names

CONDA = 'source = "conda"\npython = "3.12"\n'
"""With a later Python, torch 2.4 refuses to compile."""
RELEASES = {"2.4.1": CONDA, "2.6.0": CONDA, "2.9.1": CONDA, "2.11.0": ""}
"""conda-forge's builds are far smaller than wheels, but it has none of 2.11."""
OLD = [pytest.param(each, marks=pytest.mark.long) for each in RELEASES]


class Stack:
    """Runs a program alone or under `check`, on one release of torch."""

    def __init__(self, name, folder):
        self.project = Project(folder)
        file = self.project.write("old.toml", f'torch = "{name}"\n{RELEASES.get(name)}')
        named = stack_names.StackName(environment=None if name == "current" else str(file))
        self.python = stack_names.interpreter(named, print).python

    def alone(self, *words):
        command = [self.python, *map(str, words)]
        return subprocess.run(command, cwd=self.project.path, capture_output=True, text=True)

    def check(self, *words, options=()):
        """The program's output is the result's `err`."""
        stack = f"--python={self.python}"
        result = self.project.cli("check", stack, "--json", *options, "--", *words)
        return result, json.loads(result.out)


@pytest.fixture(scope="session", params=["current", *OLD])
def stack(request, tmp_path_factory):
    return Stack(request.param, tmp_path_factory.mktemp("project"))
