"""Whatever a case does, it costs that one cell and leaves no process behind."""

import pytest

from support import is_gone, step_case, wait_for
from torchrepro.shared.messages.outcomes import Outcome

HANG = "signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
GLUTTON = "hoard = [torch.ones(1 << 24) for _ in range(40)]; time.sleep(600)"


@pytest.mark.parametrize(
    ("body", "limits", "outcome", "signature"),
    [
        ("ctypes.string_at(0)", {}, "crash", "SIGSEGV"),
        ("os.abort()", {}, "crash", "SIGABRT"),
        ("os._exit(0)", {}, "crash", "exit status 0"),
        ("os.kill(os.getpid(), 9)", {}, "crash", "SIGKILL"),
        ("os.killpg(0, 15)", {}, "crash", "SIGTERM"),
        (HANG, {"timeout": 1}, "timeout", "no end in time"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", {"timeout": 1}, "timeout", "no end in time"),
        (GLUTTON, {"max_memory_gib": 0.8}, "oom", "out of memory"),
        ("os.closerange(0, 4096)", {}, "inconclusive", None),
        ("os.closerange(0, 3)", {}, "pass", None),
        ("assert sys.stdin.read() == ''", {}, "pass", None),
        ("os.fork()", {}, "pass", None),
        ("threading.Thread(target=time.sleep, args=(600,)).start()", {}, "pass", None),
        ("""print('{"facts": {"outcome": "pass", "done": true}}'); 1 / 0""", {}, "error", "Zero"),
    ],
)
def test_it_costs_one_cell(project, run_case, body, limits, outcome, signature):
    record = project.path / "pid"
    set_up = f"open({str(record)!r}, 'w').write(str(os.getpid()))"
    cell = run_case(step_case(body, set_up=set_up), **limits)
    assert cell.outcome.value == outcome, cell.message
    assert (cell.signature or "").startswith(signature or "")
    assert is_gone(int(record.read_text()))
    assert run_case(step_case("pass")).outcome is Outcome.PASS


@pytest.mark.parametrize(("body", "limits"), [("ctypes.string_at(0)", {}), (HANG, {"timeout": 1})])
def test_a_crash_or_hang_names_its_line(run_case, body, limits):
    assert run_case(step_case(body), **limits).location == f"case_mine.py:13   {body}"


@pytest.mark.parametrize("ending", ["pass", "os.abort()"])
def test_a_daemon_does_not_outlive_its_cell(project, run_case, ending):
    record = project.path / "pid"
    start = f"setsid sleep 600 & echo $! > '{record}'"
    run_case(step_case(f"subprocess.run({start!r}, shell=True)\n{ending}"))
    assert is_gone(int(record.read_text()))


@pytest.mark.parametrize("mebibytes", [64, pytest.param(4096, marks=pytest.mark.long)])
def test_only_the_end_of_a_flood_of_output_is_kept(runner, run_case, mebibytes):
    body = f"for _ in range({mebibytes}): print('x' * (1 << 20))\nprint('the end')"
    assert run_case(step_case(body)).outcome is Outcome.PASS
    assert runner.output.endswith("the end\n")
    assert len(runner.output) < 100_000


def test_each_cell_has_its_own_process(run_case):
    source = step_case(
        "assert is_new; torch.marked = True", set_up="is_new = not hasattr(torch, 'marked')"
    )
    assert [run_case(source).outcome for _ in range(2)] == [Outcome.PASS] * 2


def test_a_fresh_cell_gets_its_variables_and_a_crash_in_teardown_counts(run_case):
    body = """
    assert "GIVEN=early" in open("/proc/self/environ").read()
    import atexit; atexit.register(os.abort)
    """
    cell = run_case(step_case(body, options="env={'GIVEN': 'early'}"))
    assert (cell.outcome, cell.signature) == (Outcome.CRASH, "SIGABRT")


def test_a_killed_server_is_restarted_and_its_cell_run_again(project, run_case):
    record = project.path / "pid"
    body = f"""
    if not os.path.exists({str(record)!r}):
        open({str(record)!r}, "w").write(str(os.getpid()))
        os.kill(os.getppid(), 9)
        time.sleep(600)
    """
    assert run_case(step_case(body)).outcome is Outcome.PASS
    wait_for(lambda: is_gone(int(record.read_text())))


def test_reading_a_long_profile_is_no_timeout_of_the_step(run_case):
    slow_profiler = """
        profile, leave = torch.autograd.profiler.profile, torch.autograd.profiler.profile.__exit__
        profile.__exit__ = lambda *given: time.sleep(3) or leave(*given)
    """
    cell = run_case(step_case("pass", set_up=slow_profiler), timeout=2)
    assert cell.outcome.value == "pass"
