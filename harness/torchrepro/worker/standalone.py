"""The end of an exported script: run its one cell here, and fail as the cell fails."""

from __future__ import annotations

import faulthandler
import json
import os
import subprocess
import sys
import tempfile
from typing import Any

from torchrepro.worker import cell

_MEASURES = {"time": "median_s", "first": "first_s", "memory": "peak_bytes"}


class _Notebook:
    """Takes the place of the line to a runner."""

    def __init__(self, timeout: float | None) -> None:
        self.facts: dict[str, Any] = {}
        self.error: BaseException | None = None
        self._timeout = timeout

    def tell(self, **facts: Any) -> None:
        self.facts.update(facts)
        if "outcome" in facts:
            self.error = sys.exc_info()[1]

    def enter(self, phase: str, device: str | None = None, *, alone: bool = False) -> None:
        faulthandler.cancel_dump_traceback_later()
        if self._timeout and phase in ("set-up", "step"):
            faulthandler.dump_traceback_later(self._timeout, exit=True, file=sys.__stderr__ or 2)


def reproduce(path: str, task: dict[str, Any]) -> None:
    path, control = os.path.abspath(path), task["control"]
    if sys.argv[1:] == ["--control"]:
        facts = _run(path, {**task, "variant": control["variant"], "check": False})
        print("\n" + json.dumps(facts["timing"]))
        return
    facts = _run(path, task)
    if control:
        # In a process of its own: a first call, and peak memory, happen only once in each.
        said = subprocess.check_output([sys.executable, path, "--control"], text=True)
        theirs, measure = json.loads(said.splitlines()[-1]), _MEASURES[control["measure"]]
        ratio = facts["timing"][measure] / max(theirs[measure], control["floor"])
        if ratio > control["ratio"]:
            raise AssertionError(f"slow: {measure} is {ratio:,.1f}x that of {control['variant']}")
    print("No failure." if facts["checked"] else "No failure, though not all values were checked.")


def _run(path: str, task: dict[str, Any]) -> dict[str, Any]:
    notebook: Any = _Notebook(task["timeout"])
    with tempfile.TemporaryDirectory() as folder:
        cell.run(notebook, {**task, "path": path, "reference": os.path.join(folder, "right")})
    faulthandler.cancel_dump_traceback_later()
    facts: dict[str, Any] = notebook.facts
    if facts["outcome"] in ("skip", "inconclusive"):
        print("Nothing can be said:", facts["message"], file=sys.stderr)
        sys.exit(125)
    if notebook.error is not None:
        raise notebook.error
    if facts["outcome"] == "wrong":
        lines = (f"{e['name']} {e['fault']}: {e['detail']}" for e in facts["errors"])
        raise AssertionError("\n".join(lines))
    return facts
