import os
import shutil
from importlib import import_module

import pytest

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    """A real Chromium. In CI a missing one is an error, and elsewhere a skip."""
    in_ci = os.environ.get("CI")
    sync_api = (import_module if in_ci else pytest.importorskip)("playwright.sync_api")
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not program and not in_ci:
        pytest.skip("no chromium on PATH")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, "--disable-gpu"])
