"""Cells that share a process get the results that they would get alone."""

import os

import pytest

from support import is_gone, step_case, wait_for
from torchrepro.model.cells.modes import MODES
from torchrepro.model.running import sharing
from torchrepro.services.execution import turns
from torchrepro.services.execution.runner import Job, Runner, Settings
from torchrepro.shared.messages.outcomes import Outcome

PID = "make.note(os.getpid())"
HANG, SLEEP = "time.sleep(600)", "time.sleep(0.03)"


@pytest.fixture
def own_runner(runner):
    with Runner(settings=Settings(timed=False)) as own:
        yield own


@pytest.fixture
def share(project, own_runner):
    """Run a step in its mode's shared process. The record's first note is that process's id."""

    def run(body="pass", mode="cpu-onednn", file="case_mine.py", set_up="", **options):
        path = project.case(step_case(body, set_up=f"{PID}\n{set_up}", **options), file)
        (case,) = own_runner.cases(path)
        job = Job(case, case.variants[0], MODES[mode])
        return own_runner.run_shared(job, lambda cell: sharing.is_surprise(cell, ()))

    return run


def pid(cell):
    return int(cell.notes[0])


def test_a_mode_keeps_its_process_until_the_runner_closes(share, own_runner):
    cells = [share(mode=mode) for mode in ("cpu-native", "cpu-onednn") * 2]
    assert [cell.shared for cell in cells] == [False, False, True, True]
    assert pid(cells[0]) == pid(cells[2]) != pid(cells[1]) == pid(cells[3])
    own_runner.close()
    assert all(is_gone(pid(cell)) for cell in cells)


LEAKS = {
    "torch.backends.mkldnn.deterministic = True": "mkldnn_deterministic",
    "torch.backends.cudnn.benchmark = True": "cudnn_benchmark",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'": "fp32_precision",
    "torch.set_float32_matmul_precision('high')": "precision",
    "torch.backends.mha.set_fastpath_enabled(False)": "fast path",
    "torch.use_deterministic_algorithms(True)": "deterministic_algorithms",
    "torch.set_default_dtype(torch.float64)": "default_dtype",
    "torch.set_default_device('cpu')": "function_stack",
    "torch.set_grad_enabled(False)": "is_grad_enabled",
    "torch.kept = torch.inference_mode(); torch.kept.__enter__()": "inference_mode",
    "torch.autocast('cpu').__enter__()": "autocast",
    "torch.set_anomaly_enabled(True)": "anomaly",
    "torch.set_flush_denormal(True)": "denormal",
    "torch.utils._python_dispatch.BaseTorchDispatchMode().__enter__()": "dispatch_stack",
    "torch.autograd.graph.save_on_cpu().__enter__()": "saved-tensor hooks",
    "nn.modules.module.register_module_forward_hook(print)": "global hooks",
    "os.kept = torch.library.Library('mine', 'FRAGMENT'); os.kept.define('f() -> ()')": "library",
    "F.relu = F.gelu": "functional.relu",
    "torch.optim.SGD.step = print": "SGD.step",
    "torch.distributions.Distribution.set_default_validate_args(False)": "_validate_args",
    "torch.__future__.set_swap_module_params_on_conversion(True)": "__future__",
    "torch._dynamo.config.specialize_int ^= True": "dynamo.config",
    "torch.compile(lambda x: x + 1, backend='eager')(x)": "dynamo",
    "os.environ['LEFT'] = '1'": "os.environ",
    "os.chdir('/')": "working folder",
    "threading.Thread(target=time.sleep, args=(600,)).start()": "threads",
    "subprocess.Popen(['sleep', '600'])": "child processes",
    "signal.alarm(600)": "alarm",
    "import warnings, this; warnings.warn('once')": "warning",
}


@pytest.mark.parametrize(("body", "name"), LEAKS.items())
def test_what_cannot_be_put_back_ends_the_process(share, body, name):
    cell = share(body, options="reference=None")
    assert cell.outcome is Outcome.PASS, cell.message
    assert name in ", ".join(cell.left_changed)
    assert is_gone(pid(cell))


def test_making_an_optimizer_changes_nothing(share):
    cell = share("torch.optim.RMSprop([x.clone().requires_grad_()]).step()")
    assert (cell.outcome, cell.left_changed) == (Outcome.PASS, ())


def test_the_rest_is_put_back(project, share):
    look = """
    import helper, random
    helper.calls += 1
    sdp = torch.backends.cuda.flash_sdp_enabled()
    make.note((helper.FOLDER, helper.calls, len(sys.path), sdp, torch.get_num_threads()))
    make.note((torch.rand(1), random.random(), torch.is_warn_always_enabled()))
    torch.backends.cuda.enable_flash_sdp(False); torch.set_num_threads(1); sys.path.append("x")
    """
    cells = []
    for folder in ("a", "a", "b"):
        project.write(f"{folder}/helper.py", f"FOLDER, calls = {folder!r}, 0")
        set_up = f"if not make.is_reference:{look}"
        cells.append(share(set_up=set_up, file=f"{folder}/case_mine.py"))
    assert cells[0].notes == cells[1].notes
    assert cells[2].notes == tuple(note.replace("'a'", "'b'") for note in cells[0].notes)


def test_a_warning_that_torch_gives_once_is_in_each_record(share):
    share()
    cells = [share("torch.nested.nested_tensor([x])") for _ in range(2)]
    assert cells[0].warnings == cells[1].warnings != ()
    cells = [share("x.clone().index_reduce_(0, torch.arange(8), x, 'mean')") for _ in range(2)]
    assert cells[0].warnings == cells[1].warnings != ()
    assert pid(cells[0]) == pid(cells[1])


def test_a_cell_shows_only_its_own_output(share, own_runner):
    share("print('first')")
    share("print('second')")
    assert set(own_runner.output.split()) == {"second"}


def test_no_step_is_timed_after_malloc_was_tuned(share, own_runner):
    untimed = share()
    own_runner.settings = Settings(timed=True)
    short, long, after = (share(body, options="threads=1") for body in ("pass", SLEEP, "pass"))
    assert pid(short) == pid(long)
    assert long.left_changed == ("malloc's settings",)
    assert len({pid(untimed), pid(long), pid(after)}) == 3


def test_a_child_that_dies_while_idle_costs_nothing(share):
    os.kill(pid(share()), 9)
    cell = share()
    assert (cell.outcome, cell.shared, cell.when_shared) == (Outcome.PASS, False, None)


def test_a_cell_that_needs_the_memory_of_an_idle_child_ends_it(share, own_runner):
    idle, host = pid(share()), own_runner.machine.host
    with turns.reserve([host], host.free_gib - 2 * turns.IDLE_GIB):
        assert not is_gone(idle)
    with turns.reserve([host], host.free_gib - turns.IDLE_GIB / 2):
        assert is_gone(idle)
    assert share().outcome is Outcome.PASS


def test_a_child_is_not_handed_a_cell_from_another_folder(share, monkeypatch, tmp_path):
    first = share()
    monkeypatch.chdir(tmp_path)
    assert not share().shared
    assert is_gone(pid(first))


def among_healthy_cells(project, planted, *words):
    """Each planted cell has a healthy one before it and after it."""
    healthy = """
    assert torch.is_grad_enabled() and torch.get_default_dtype() is torch.float32
    assert not torch.backends.cudnn.deterministic
    """
    sources = [step_case(healthy, "healthy", set_up=PID)]
    for name, (body, options) in planted.items():
        sources.append(step_case(body, name, options))
        sources.append(step_case(healthy, f"after_{name}", set_up=PID))
    project.case("".join(sources))
    result = project.cli("run", ".", "--share", "--no-timing", *words)
    cells = project.runs()[-1].cells
    assert len(cells) == len(sources)
    for cell in cells:
        if cell.case not in planted:
            wait_for(lambda cell=cell: is_gone(pid(cell)))
    return result, {cell.case: cell for cell in cells}


FLAGS = "torch.backends.cudnn.deterministic = True; torch.set_grad_enabled(False)"


def test_planted_faults_cost_no_other_cell_its_result(project):
    planted = {
        "tidy": ("pass", ""),
        "crash": ("ctypes.string_at(0)", ""),
        "timeout": (HANG, "timeout=1"),
        "oom": ("torch.empty(1 << 50)", ""),
        "error": ("1 / 0", ""),
        "wrong": ("y = -y", ""),
        "flags": (FLAGS, ""),
    }
    result, cells = among_healthy_cells(project, planted, "--mode=cpu-native")
    failed = {name: cell for name, cell in cells.items() if cell.outcome is not Outcome.PASS}
    assert list(failed) == ["crash", "timeout", "oom", "error", "wrong"]
    assert all(cell.outcome.value == name and not cell.shared for name, cell in failed.items())
    assert not any(cell.when_shared for cell in cells.values())
    assert cells["after_tidy"].shared and cells["flags"].shared
    assert result.status == 1


@pytest.mark.gpu
def test_planted_gpu_faults_cost_no_other_cell_its_result(project):
    far = "torch._C._construct_storage_from_data_pointer(0xDEAD0000, x.device, 32)"
    planted = {
        "tidy": ("torch.empty(1 << 28, device=x.device); x @ x", ""),
        "asserts": ("y = x[torch.full((8,), 99, device=x.device)]", ""),
        "illegal": (f"y = x + x.new_empty(0).set_({far}, 0, (8,), (1,))", ""),
        "hang": ("torch.cuda._sleep(1 << 40)", "timeout=2"),
        "flags": (FLAGS, ""),
    }
    _, cells = among_healthy_cells(project, planted, "--mode=cuda-cudnn-default")
    failed = {name: cell for name, cell in cells.items() if cell.outcome is not Outcome.PASS}
    assert list(failed) == ["asserts", "illegal", "hang"]
    assert "device-side assert" in failed["asserts"].message
    assert "illegal memory access" in failed["illegal"].message
    assert failed["hang"].outcome is Outcome.TIMEOUT
    assert not any(cell.shared for cell in failed.values())
    assert not any(cell.when_shared for cell in cells.values())
    assert cells["after_tidy"].shared, [cell.left_changed for cell in cells.values()]
    assert cells["after_tidy"].checked and cells["flags"].left_changed


@pytest.mark.gpu
def test_a_known_error_ends_its_process_only_if_the_gpu_has_faulted(project):
    fault = "y = x[torch.full((8,), 99, device=x.device)]"
    steps = {"a": "pass", "refused": "1 / 0", "b": "pass", "asserts": fault, "c": "pass"}
    project.case("".join(step_case(body, name, set_up=PID) for name, body in steps.items()))
    known = (f"[[known]]\ncase = '{name}'\noutcome = 'error'\n" for name in ("refused", "asserts"))
    project.write("expectations.toml", "".join(known))
    project.cli("run", ".", "--share", "--no-timing", "--mode=cuda-native")
    cells = {cell.case: cell for cell in project.runs()[-1].cells}
    assert pid(cells["a"]) == pid(cells["b"]) != pid(cells["c"])
    assert cells["c"].outcome is Outcome.PASS and cells["c"].checked


@pytest.mark.gpu
def test_an_earlier_cells_gpu_memory_does_not_count_as_this_ones(project):
    on_host = "@case()\ndef on_host(make):\n    return lambda: {'y': torch.ones(8)}\n"
    project.case(step_case("os.kept = x @ x") + on_host)
    project.cli("run", ".", "--share", "--no-timing", "--mode=cuda-native")
    cell = project.runs()[-1].cells[-1]
    assert (cell.shared, cell.checked) == (True, False)


MARK = step_case("os.marked = True", "marks")
KNOWN = "[[known]]\ncase = 'planted'\noutcome = 'wrong'"
WORDS = ("run", ".", "--mode=cpu-native", "--no-timing")


def test_a_failure_only_after_other_cells_is_never_green(project):
    project.case(MARK + step_case("y = -y if hasattr(os, 'marked') else y"))
    result = project.cli(*WORDS, "--share")
    cell = project.runs()[-1].cells[-1]
    assert (cell.outcome, cell.checked, cell.shared) == (Outcome.PASS, False, False)
    assert cell.when_shared.outcome is Outcome.WRONG
    assert "differ in a shared process: 1 cell" in result.out
    assert "pass in a process of its own, but after other cells wrong: y off by" in result.out
    assert result.status == 125
    assert project.pytest("--repro-share", "--repro-mode=cpu-native").status == 1
    resumed = project.cli(*WORDS, "--resume")
    assert "resumed: 1 cell run, 1 kept" in resumed.out
    assert resumed.status == 0


def test_a_pass_where_a_fault_is_known_is_confirmed(project):
    project.case(MARK + step_case("y = y if hasattr(os, 'marked') else -y"))
    project.write("expectations.toml", KNOWN)
    result = project.cli(*WORDS, "--share")
    cell = project.runs()[-1].cells[-1]
    assert (cell.outcome, cell.when_shared.outcome) == (Outcome.WRONG, Outcome.PASS)
    assert "differ in a shared process" in result.out
    assert "fixed" not in result.out


@pytest.mark.parametrize(("more", "is_shared"), [([], True), (["--strict"], False)])
def test_only_a_known_wrong_result_stands_unconfirmed(project, more, is_shared):
    project.case(MARK + step_case("y = -y"))
    project.write("expectations.toml", KNOWN)
    project.cli(*WORDS, "--share", *more)
    cell = project.runs()[-1].cells[-1]
    assert (cell.outcome, cell.shared) == (Outcome.WRONG, is_shared)


@pytest.mark.parametrize(("more", "shares"), [([], True), (["--isolate"], False)])
def test_only_bundled_cases_share_unasked(project, more, shares):
    project.case(MARK + step_case("pass"))
    healthy = [f"{name}_double_backward[first_order]" for name in ("rnn", "sdpa")]
    project.cli("run", *healthy, *WORDS[1:], *more)
    cells = project.runs()[-1].cells
    assert not any(cell.shared for cell in cells if cell.case in ("marks", "planted"))
    assert any(cell.shared for cell in cells) is shares


def test_a_case_is_isolated_by_its_word_and_not_by_its_name(project):
    options = {"stale_cache": "compiled=True", "declared": "isolate=True"}
    project.case(MARK + "".join(step_case("pass", *each) for each in options.items()))
    project.cli(*WORDS, "--share")
    assert [cell.shared for cell in project.runs()[-1].cells] == [False, True, False]


def test_sharing_and_isolating_exclude_each_other(project):
    project.case(MARK)
    result = project.cli(*WORDS, "--share", "--isolate")
    assert (result.status, "give --share or --isolate, not both" in result.text) == (2, True)
