"""How a watched program ends: at `--steps`, or because a part of it died."""

import pytest

LOOP = """\
import atexit, multiprocessing, sys, torch
model = torch.nn.Linear(2, 1)
def infer(step):
    with torch.no_grad():
        print("step", step, model(torch.ones(2)).dim())
def save():
    open("saved", "w")
atexit.register(save)
"""
COMPILED_STEP = """\
optimizer = torch.optim.SGD(model.parameters(), 0.1)
@torch.compile(backend="aot_eager")
def train(x):
    model(x).sum().backward()
    optimizer.step()
def run(step):
    train(torch.ones(2))
    print("step", step)
"""
PROGRAMS = {
    "pool": "def run(step): multiprocessing.Pool(1).map(infer, range(9))",
    "compiled step": COMPILED_STEP,
    "compiled in place": "model.compile(backend='aot_eager')\nrun = infer",
}
TESTS = """\
import pytest, torch
@pytest.mark.parametrize("number", range(4))
def test_it(number):
    torch.ones(1, requires_grad=True).exp().backward()
    assert number != {failing}
"""


@pytest.mark.parametrize(
    "name",
    [each if each == "pool" else pytest.param(each, marks=pytest.mark.long) for each in PROGRAMS],
)
def test_steps_end_the_program_before_it_saves(stack, name):
    main = "try:\n    [run(step) for step in range(9)]\nfinally:\n    save()\n"
    script = stack.project.write("loop.py", f"{LOOP}{PROGRAMS[name]}\n{main}")
    result, found = stack.check(script, options=["--steps=2"])
    assert (found["ending"], found["steps"], result.err.count("step ")) == ("was stopped", 2, 2)
    assert not (stack.project.path / "saved").exists()


@pytest.mark.long
@pytest.mark.parametrize(("failing", "status"), [(3, 0), (0, 125)])
def test_steps_end_a_test_suite_and_hide_no_failure(project, failing, status):
    project.write("test_it.py", TESTS.format(failing=failing))
    assert project.cli("check", "--steps=2", "--", "pytest", "test_it.py").status == status


@pytest.mark.long
def test_steps_wait_for_every_rank(project):
    body = """\
    import time, torch
    torch.distributed.init_process_group("gloo")
    for step in range(9):
        torch.ones(1, requires_grad=True).exp().backward()
        time.sleep(torch.distributed.get_rank())
        open(f"{torch.distributed.get_rank()}-{step}", "w")
    """
    launcher = ("torchrun", "--standalone", "--nproc-per-node=2")
    result = project.cli("check", "--steps=2", "--", *launcher, project.write("ranks.py", body))
    assert result.status == 0
    assert sorted(each.name for each in project.path.glob("?-?")) == ["0-0", "0-1", "1-0", "1-1"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("threading.Thread(target=lambda: 1 / 0).start()", 125),
        ("in_a_child(lambda: os.kill(os.getpid(), 9))", 125),
        ("in_a_child(lambda: sys.exit(3))", 125),
        ("in_a_child(lambda: os._exit(0))", 0),
        ("with multiprocessing.Pool(1) as pool: pool.apply(work)", 0),
    ],
)
def test_a_part_that_died_is_no_clean_end(project, ending, status):
    body = f"""\
    import multiprocessing, os, sys, threading, torch
    def work():
        torch.ones(2).exp()
    def in_a_child(end):
        child = multiprocessing.Process(target=lambda: (work(), end()))
        child.start()
        child.join()
    {ending}
    torch.ones(3).exp()
    """
    assert project.cli("check", "--", project.write("parts.py", body)).status == status


@pytest.mark.long
def test_a_crash_is_named_though_the_program_has_taken_over_faulthandler(project):
    body = """\
    import ctypes, faulthandler, multiprocessing, torch
    library = torch.library.Library("mine", "DEF")
    library.define("fall(Tensor x) -> Tensor")
    library.impl("fall", lambda x: ctypes.string_at(0), "CPU")
    def work():
        faulthandler.enable()
        torch.ops.mine.fall(torch.ones(1))
    child = multiprocessing.Process(target=work)
    child.start()
    child.join()
    """
    result = project.cli("check", "--", project.write("falls.py", body))
    assert result.status == 1 and "falls.py:7" in result.out
