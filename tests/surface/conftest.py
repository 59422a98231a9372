"""The released surface: what users' cases, scripts, stored files and links rely on.

These tests use nothing but that surface, so they also run against the release itself:

    git worktree add ../released dbd066e && cp -r tests/surface tests/samples ../released/tests \\
        && cd ../released && PYTHONPATH=$PWD/harness pytest tests/surface --long

`--long` adds the few tests that start more interpreters, such as a confirmed bisect.

A later release may add to the surface, so each list in `released/` must be a subset of what is
found. With `EXTEND_RELEASED=1` the lists gain what is new; no line is ever removed. Messages,
numeric limits and a run's closing summary are free to change, and are not pinned.
"""

import secrets
import subprocess

import pytest
from surface_support import Shell

collect_ignore = ["project"]  # Its cases fail on purpose.

HOLD_THE_SERVER = """\
import sys

def test_hold():
    print("holding", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="session")
def new_shell(tmp_path_factory):
    """Makes shells that share one fork server, which a waiting pytest run keeps alive."""
    variables = {
        "TORCHREPRO_SESSION": secrets.token_hex(8),
        "TORCHREPRO_LOCKS": str(tmp_path_factory.mktemp("locks")),
        "TORCHREPRO_CACHE": str(tmp_path_factory.mktemp("cache")),
    }

    def create():
        return Shell(tmp_path_factory.mktemp("project"), variables)

    first = create()
    (first.folder / "test_hold.py").write_text(HOLD_THE_SERVER)
    command = "SET_BY=first pytest -qs case_small.py test_hold.py -k test_hold"
    with first.start(command, stdin=subprocess.PIPE) as holder:
        assert any("holding" in line for line in holder.stdout), "the fork server did not start"
        yield create
        holder.communicate()


@pytest.fixture
def shell(new_shell):
    return new_shell()
