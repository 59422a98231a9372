"""Kill a child, the server, an xdist worker and the controller, at random moments.

The long form makes 200 kills, half of them among cells that share processes.
TORCHREPRO_STRESS_PYTHON names an interpreter whose torch imports more quickly.
"""

import contextlib
import os
import random
import re
import secrets
import sys
import time
from pathlib import Path

import psutil
import pytest

from support import wait_for
from torchrepro.services import locks
from torchrepro.services.execution import connection

CASE = """
@case(variants={f"v{n}": {"right": n % 2 == 0} for n in range(CELLS)})
def mixed(make, right):
    x = make.randn(8)
    return lambda: (time.sleep(0.01), {"y": x if right or make.is_reference else -x})[1]
"""


class Victim:
    def __init__(self, project, cells, mode="cpu-native", shares=False):
        self.project, self.token = project, secrets.token_hex(8)
        project.case(CASE.replace("CELLS", str(cells)))
        python = os.environ.get("TORCHREPRO_STRESS_PYTHON", sys.executable)
        words = ["-v", "-n2", f"--repro-mode={mode}", f"--repro-python={python}"]
        if shares:  # A known failure leaves its process alive.
            wrong = [f"v{n}" for n in range(1, cells, 2)]
            known = f"[[known]]\ncase = 'mixed'\noutcome = 'wrong'\nvariant = {wrong}"
            project.write("expectations.toml", known)
            words.append("--repro-share")
        env = {"TORCHREPRO_SESSION": None, "VICTIM": self.token, "PYTHONUNBUFFERED": 1}
        self.controller = project.start("pytest", *words, env=env)

    def processes(self):
        found = {"child": [], "server": [], "worker": [], "controller": []}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, AttributeError):
                if process.environ().get("VICTIM") == self.token:
                    found[self.role(process)].append(process)
        return found

    def role(self, process):
        if "server" in process.cmdline():
            return "child" if "server" in process.parent().cmdline() else "server"
        return "controller" if process.pid == self.controller.pid else "worker"

    def kill(self, role, draw):
        def attempt():
            assert self.controller.poll() is None, "the run ended by itself"
            with contextlib.suppress(IndexError, psutil.Error):
                draw.choice(self.processes()[role]).kill()
                return True

        time.sleep(draw.uniform(0, 0.4))
        wait_for(attempt, 120)

    def check(self):
        result = self.project.finish(self.controller)
        wait_for(lambda: not any(self.processes().values()))
        (run,) = self.project.runs()
        passed = {cell.variant for cell in run.cells if cell.outcome.value == "pass"}
        assert all(int(variant[1:]) % 2 == 0 for variant in passed)
        assert set(re.findall(r"PASSED .*mixed\[(v\d+)-", result.out)) <= passed
        assert len({cell.id for cell in run.cells}) == len(run.cells)
        assert not any(map(locks.is_held, Path(os.environ["TORCHREPRO_LOCKS"]).iterdir()))
        return run


def begun(project):
    return any(path.read_text().count("\n") > 1 for path in project.path.glob("results/*"))


def kill_each_role(project, seed):
    draw, victim = (
        random.Random(seed),
        Victim(project, 1500 if seed % 2 else 300, shares=seed % 2 == 1),
    )
    wait_for(lambda: begun(project), 120)
    for role in [*draw.sample(["child", "server", "worker"], 3), "controller"]:
        victim.kill(role, draw)
    assert victim.check().finished is None


@pytest.mark.parametrize("seed", [0, 1], ids=["isolated", "shared"])
def test_kills_lose_nothing_and_leave_nothing(project, seed):
    kill_each_role(project, seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2, 50))
def test_many_more_kills(project, seed):
    kill_each_role(project, seed)


@pytest.mark.parametrize("shares", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_run_outlasts_its_server(project, shares):
    cells = 40 if shares else 10
    victim = Victim(project, cells, shares=shares)
    wait_for(lambda: begun(project), 120)
    wait_for(lambda: victim.processes()["server"])[0].kill()
    run = victim.check()
    assert run.finished
    outcomes = sorted(cell.outcome.value for cell in run.cells)
    assert outcomes == sorted(["pass", "wrong"] * (cells // 2))
    assert any(cell.shared for cell in run.cells) is shares


@pytest.mark.gpu
@pytest.mark.parametrize("shares", [False, True])
def test_kills_leave_no_gpu_memory(project, run_case, shares):
    def free():
        source = (
            "@case(reference=None)\ndef free(make):\n    make.skip(torch.cuda.mem_get_info()[0])"
        )
        return int(run_case(source, "cuda-native").message)

    before, draw, victim = free(), random.Random(0), Victim(project, 1500, "cuda-native", shares)
    wait_for(lambda: begun(project), 120)
    for role in ("child", "server", "worker", "controller"):
        victim.kill(role, draw)
    victim.check()
    wait_for(lambda: free() > before - (64 << 20))


def test_what_a_killed_server_left_is_swept_once_it_is_old(tmp_path):
    old, recent, other = (tmp_path / f"torchrepro-{n}" for n in ("a" * 16, "b" * 16, "results-x"))
    for folder in (old, recent, other):
        folder.mkdir()
    for folder in (old, other):
        os.utime(folder, (0, 0))
    connection._sweep(tmp_path / "ours")
    assert set(tmp_path.iterdir()) == {recent, other}
