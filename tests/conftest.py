import inspect
import secrets
import signal
from pathlib import Path

import pytest

from support import Project
from torchrepro.model.cells.modes import MODES
from torchrepro.services.execution.runner import Job, Runner, Settings

collect_ignore = ["samples"]  # Its case files are stored findings, which fail.

# A shell ignores SIGINT for a job in the background, and the tests' commands would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the long forms of tests")


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector, obj):
    """A long test may have hundreds of parameters, which are not expanded only to be skipped."""
    marks = getattr(obj, "pytestmark", ()) if inspect.isfunction(obj) else ()
    is_long = any(mark.name == "long" for mark in marks)
    return [] if is_long and not collector.config.getoption("long") else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("long"):
        pytest.skip("a long test: pass --long")


@pytest.fixture(scope="session", autouse=True)
def _own_machine(tmp_path_factory):
    """Each worker has its own locks, cache and warm server, which its commands join."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHREPRO_LOCKS", str(tmp_path_factory.mktemp("locks")))
        patch.setenv("TORCHREPRO_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # Spinning threads starve the other workers.
        patch.setenv("TORCHREPRO_SESSION", secrets.token_hex(8))
        patch.setenv("PYTHONPATH", str(Path(__file__).parent.parent / "harness"), prepend=":")
        yield


@pytest.fixture(scope="session")
def runner(_own_machine):
    with Runner(settings=Settings(timed=False)) as warm:
        assert warm.stack.torch
        yield warm


@pytest.fixture(autouse=True)
def _gpu_tests_need_a_gpu(request):
    if request.node.get_closest_marker("gpu") and not request.getfixturevalue("runner").stack.gpu:
        pytest.skip("no GPU")


@pytest.fixture
def project(tmp_path, runner):
    return Project(tmp_path)


@pytest.fixture
def run_case(project, runner):
    """Run one cell of a case given as source, and return its record."""

    def run(source, mode="cpu-onednn", variant=None, **settings):
        path = source if isinstance(source, Path) else project.case(source)
        (case,) = runner.cases(path)
        chosen = case.variant(variant) if variant else case.variants[0]
        return runner.run(Job(case, chosen, MODES[mode]), Settings(**{"timed": False, **settings}))

    return run
