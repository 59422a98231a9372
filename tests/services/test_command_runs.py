"""How real commands end. Most import no torch, which keeps them quick."""

import os
import sys

import pytest

from support import Project, is_gone, wait_for
from torchrepro.model.programs import command_results, commands
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.programs import command_runs
from torchrepro.services.programs import commands as command_files
from torchrepro.services.programs.workspaces import Workspace

FAIL = "def fail():\n    raise ValueError('the real error')\n"
REAL = ("error", "ValueError: the real error", "helper.py:2")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path)
    project.write("helper.py", FAIL)
    return project


def ran(*words, timeout=None):
    command = commands.parse(words)
    return command_runs.run(Interpreter(), command, Workspace.of(command), timeout, print)


def told(ended):
    frame = command_results.users_frame(ended.frames, None)
    place = frame and f"{os.path.basename(frame.file)}:{frame.line}"
    return ended.outcome.value, (ended.message or "").partition("\n")[0], place


def handled(line):
    return f"try:\n    helper.fail()\nexcept ValueError:\n    {line}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("sys.exit(0)", ("pass", "", None)),
        (handled("traceback.print_exc()"), ("pass", "", None)),
        ("helper.fail()", REAL),
        (handled("sys.exit(1)"), REAL),
        (handled("raise SystemExit('gave up')"), REAL),
        (handled("traceback.print_exc()") + "\nsys.exit(1)", REAL),
        ("sys.excepthook = lambda *_: None\nhelper.fail()", REAL),
        ("subprocess.check_call(['python', '-c', 'import helper; helper.fail()'])", REAL),
        ("raise SystemExit('the loss is NaN')", ("error", "the loss is NaN", "train.py:2")),
        ("sys.stdout.buffer.write(b'\\xff')\nexit(3)", ("error", "exit status 3", "train.py:3")),
        ("os._exit(4)", ("error", "exit status 4", None)),
        ("os.abort()", ("crash", "SIGABRT", "train.py:2")),
        ("input()", ("error", "EOFError: EOF when reading a line", "train.py:2")),
    ],
)
def test_the_real_error_and_the_users_line(folder, source, expected):
    folder.write("train.py", f"import helper, os, subprocess, sys, traceback\n{source}")
    assert told(command_results.whole(ran("train.py").run)) == expected


@pytest.mark.parametrize(
    "source",
    [
        "import no_such_package",
        "from os import no_such_name",
        "import unfit",
        "import dies",
        "def main():\n    import unfit\nmain()",
        "try:\n    import no_such_package\nexcept ImportError:\n    raise SystemExit('install it')",
        "this is no Python",
    ],
)
def test_a_failure_to_import_is_no_answer(folder, source):
    folder.write("unfit.py", "import os\nos.no_such_function()")
    folder.write("dies.py", "import os\nos.abort()")
    folder.write("train.py", source)
    assert command_results.whole(ran("train.py").run).outcome.value == "inconclusive"


@pytest.mark.parametrize("words", [["kit/main.py"], ["-m", "kit.main"], ["python", "-u", "kit"]])
def test_a_program_sees_what_python_would_show_it(folder, words):
    source = """
        import os, sys
        print(__name__, sys.argv[1:], os.path.abspath(sys.path[0]), os.path.basename(__file__))
    """
    folder.write("kit/main.py", source)
    folder.write("kit/__main__.py", source)
    plain = os.popen(" ".join([sys.executable, *commands.parse(words).words, "-- x"])).read()
    assert ran(*words, "--", "x").run.output == plain != ""


def test_a_command_that_runs_out_of_time_leaves_no_process(folder):
    source = """
        import subprocess, time
        print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)
        time.sleep(600)
    """
    folder.write("train.py", source)
    run = ran("train.py", timeout=3).run
    assert command_results.whole(run).outcome.value == "timeout"
    assert wait_for(lambda: is_gone(int(run.output)))


TESTS = """
    import os, pytest, helper
    def test_passes(): pass
    def test_raises(): helper.fail()
    def test_skipped(): pytest.importorskip("no_such_package")
    def test_imports(): import no_such_package
    def test_lacks_a_plugin(no_such_fixture): pass
    @pytest.mark.xfail
    def test_expected(): helper.fail()
    def test_dies(): os.abort()
    def test_not_reached(): pass
"""


def test_each_pytest_test_has_its_own_result(folder):
    folder.write("test_it.py", TESTS)
    run = ran("pytest", "-W", "error", "--tb=no", "-p", "no:benchmark").run
    found = {test[17:]: told(each) for test, each in command_results.tests(run).items()}
    assert {test: each[0] for test, each in found.items()} == {
        "passes": "pass",
        "raises": "error",
        "skipped": "skip",
        "imports": "inconclusive",
        "lacks_a_plugin": "inconclusive",
        "expected": "skip",
        "dies": "crash",
    }
    assert (found["raises"], found["dies"]) == (REAL, ("crash", "SIGABRT", "test_it.py:10"))


@pytest.mark.parametrize(
    ("words", "outcome", "said"),
    [
        (["test_it.py::test_skipped"], "skip", "no_such_package"),
        (["test_it.py::test_typo"], "inconclusive", "not found"),
        (["test_unfit.py"], "inconclusive", "No module named 'no_such_package'"),
        pytest.param(["sub"], "inconclusive", "no_such_package", marks=pytest.mark.long),
        pytest.param(["test_it.py", "-k", "nothing"], "inconclusive", "", marks=pytest.mark.long),
        pytest.param(["test_it.py", "-n1", "-kraises"], "error", "real", marks=pytest.mark.long),
        pytest.param(["test_it.py", "-n1", "-kdies"], "crash", "SIGABRT", marks=pytest.mark.long),
    ],
)
def test_a_pytest_run_in_which_nothing_passed_is_no_pass(folder, words, outcome, said):
    folder.write("test_it.py", TESTS)
    folder.write("test_unfit.py", "import no_such_package")
    folder.write("sub/conftest.py", "import no_such_package")
    ended = command_results.whole(ran("pytest", *words).run)
    assert (ended.outcome.value, said in ended.message) == (outcome, True)


RANKS = """
    import helper, torch, torch.distributed as dist
    def work(rank):
        if rank == 1:
            helper.fail()
    if __name__ == "__main__":
        {}
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("words", "main"),
    [
        (
            ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
            "dist.init_process_group('gloo'); work(dist.get_rank()); dist.barrier()",
        ),
        ([], "torch.multiprocessing.spawn(work, nprocs=2)"),
        ([], "list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=lambda _: work(1)))"),
    ],
)
def test_the_error_of_a_rank_or_a_worker_is_the_one_that_is_told(folder, words, main):
    folder.write("train.py", RANKS.format(main))
    assert told(command_results.whole(ran(*words, "train.py").run)) == REAL


@pytest.mark.gpu
def test_the_gpu_is_named_only_if_the_command_used_it(folder, runner):
    crashes = ran("-c", "import os, torch; torch.ones(1, device='cuda'); os.abort()")
    assert crashes.probed.stack == runner.stack
    hides = "import os, torch; os.environ['CUDA_VISIBLE_DEVICES'] = ''"
    hidden = ran("-c", f"{hides}; assert not torch.cuda.is_available()")
    assert (hidden.run.status, hidden.probed.stack.gpu) == (0, None)


@pytest.mark.parametrize(
    ("source", "inside", "is_pytest"),
    [
        ("def test_a(): pass", "", True),
        ("class TestA:\n    def test_a(self): pass", "::TestA::test_a[1-x]", True),
        ("def test_it(): pass", "::test_it", True),
        ("def test_a(): pass\ntest_a()", "", False),
        ("def test_a(): pass\nif __name__ == '__main__': main()", "", False),
        ("def test_a(): pass\nif __name__ == '__main__': main()", "::test_a", True),
        ("assert 1", "::test_it[reported-cpu-native]", False),
        ("from torchrepro import case\n@case()\ndef test_a(make): pass", "::test_a", False),
    ],
)
def test_an_ordinary_test_is_told_from_a_script_and_a_case(folder, source, inside, is_pytest):
    folder.write("test_it.py", source)
    assert command_files.is_pytest_id(f"test_it.py{inside}") is is_pytest
