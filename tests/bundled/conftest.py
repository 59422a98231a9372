import runpy

import pytest

from support import ROOT
from torchrepro.services import catalog


@pytest.fixture(scope="session")
def faults_script():
    return runpy.run_path(str(ROOT / "tools/derive_advisories.py"))


@pytest.fixture(scope="session")
def published(faults_script):
    return faults_script["published"]()


@pytest.fixture(scope="session")
def bundled_cases(faults_script, runner):
    found = faults_script["load_cases"](runner)
    assert {name: case.path for name, case in found.items()} == {
        name: str(path) for name, path in catalog.bundled().items()
    }
    return found
