from concurrent.futures import ThreadPoolExecutor

from support import cell, run, step_case
from torchrepro.services import catalog


def test_accept_turns_a_red_run_green_and_keeps_the_users_comments(project):
    project.case(step_case("y = -y"))
    project.write("expectations.toml", "# mine\n")
    command = ("run", ".", "--mode", "cpu", "--no-timing")
    assert project.cli(*command).status == 1
    assert "1 expectation added" in project.cli("accept", "latest").out
    known = project.cli(*command)
    assert (known.status, "y off by" in known.out) == (0, False)
    named = project.cli("run", "case_mine.py::planted[reported]", *command[2:])
    assert (named.status, "in cpu-native, cpu-onednn: y off by 1e0: " in named.out) == (0, True)
    strict = project.cli(*command, "--strict")
    assert (strict.status, "cpu-native]' --strict" in strict.out) == (1, True)
    assert (project.path / "expectations.toml").read_text().startswith("# mine\n")


def test_accepts_at_once_lose_nothing_and_repeat_nothing(tmp_path):
    """Each thread opens the file for itself, so the lock treats them as it does processes."""
    path, names = tmp_path / "expectations.toml", [f"case{n}" for n in range(12)]
    runs = [run(cell(name, outcome="crash", signature="SIGSEGV")) for name in names * 2]
    with ThreadPoolExecutor(len(runs)) as pool:
        list(pool.map(lambda each: catalog.accept(each, path), runs))
    assert sorted(each.case for each in catalog.read_expectations(path)) == sorted(names)
