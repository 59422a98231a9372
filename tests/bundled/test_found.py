"""The scripts of docs/found.md show their faults in plain torch."""

import re
import subprocess
import sys

import pytest

from support import ROOT
from torchrepro.model.advisories.records import release
from torchrepro.services import advisory_files

SCRIPTS = dict(
    re.findall(
        r"^## (\w+)\n.*?```python\n(.*?)```", (ROOT / "docs/found.md").read_text(), re.M | re.S
    )
)


@pytest.mark.long
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_fails_where_its_case_was_seen_to(name, runner):
    device = "cuda" if "cuda" in SCRIPTS[name] else "cpu"
    advisory = advisory_files.bundled().by_case.get(name)
    seen = [
        each
        for each in (advisory.failures if advisory else ())
        if each.mode.startswith(device) and each.versions.torch == release(runner.stack.torch)
    ]
    if not seen or (device == "cuda" and not runner.stack.gpu):
        pytest.skip("no published run shows the fault on this stack")
    if "liger_kernel" in SCRIPTS[name]:
        pytest.importorskip("liger_kernel")
    done = subprocess.run([sys.executable, "-c", SCRIPTS[name]], capture_output=True, text=True)
    assert re.search("^AssertionError" if seen[0].is_silent else "^RuntimeError", done.stderr, re.M)
