"""A shell in a user's project, and the comparison with the lists in `released/`."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent.parent
PLUGIN = "torchrepro.plugin"
_COMMANDS = """\
torchrepro() { "$PYTHON" -m torchrepro "$@"; }
pytest() { "$PYTHON" -m pytest "$@"; }
"""


class Shell:
    """Runs this checkout's commands, with no GPU, in a copy of `project/` and `tests/samples/`."""

    def __init__(self, folder, variables):
        self.folder = folder
        shutil.copytree(HERE / "project", folder, dirs_exist_ok=True)
        shutil.copytree(HERE.parent / "samples", folder / "samples")
        # Without bytecode, each of the many commands would compile the harness again.
        dropped = ("PYTEST_", "TORCHREPRO_", "PYTHONDONTWRITEBYTECODE")
        self._variables = {
            **{name: value for name, value in os.environ.items() if not name.startswith(dropped)},
            **variables,
            "PYTHON": sys.executable,
            "PYTHONPATH": str(CHECKOUT / "harness"),
            "CHECKOUT": str(CHECKOUT),
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_WAIT_POLICY": "PASSIVE",
            "COLUMNS": "200",
        }
        if not entry_points(group="pytest11", name=PLUGIN):  # The checkout is not installed.
            self._variables["PYTEST_PLUGINS"] = PLUGIN

    def start(self, command, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT):
        return subprocess.Popen(
            ["bash", "-c", _COMMANDS + command],
            cwd=self.folder,
            env=self._variables,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )

    def run(self, command, status=0):
        """The command's standard output, once it has ended with `status`."""
        with self.start(command, stderr=subprocess.PIPE) as process:
            out, err = process.communicate()
        assert process.returncode == status, f"$ {command}\n{out}{err}"
        return out

    def json(self, command, status=0):
        return json.loads(self.run(command, status))

    def read(self, name):
        return (self.folder / name).read_text()

    def records(self, pattern="results/*.jsonl"):
        """The lines of the one results file that matches."""
        (path,) = self.folder.glob(pattern)
        return [json.loads(line) for line in path.read_text().splitlines()]


def key_paths(value, prefix=""):
    """Every key of a JSON value, written as in `errors[].name`."""
    if isinstance(value, list):
        return {path for each in value for path in key_paths(each, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    paths = set()
    for key, each in value.items():
        path = f"{prefix}.{key}" if prefix else key
        paths |= {path, *key_paths(each, path)}
    return paths


def missing(name, found):
    """The lines of `released/NAME.txt` that are not among those found."""
    path, found = HERE / "released" / f"{name}.txt", set(found)
    if os.environ.get("EXTEND_RELEASED"):
        earlier = path.read_text().splitlines() if path.exists() else []
        path.write_text("".join(f"{line}\n" for line in sorted({*earlier, *found})))
    released = path.read_text().splitlines()
    assert released, f"{path.name} is empty"
    return [line for line in released if line not in found]
