"""The judge on whole cells: each kind of hidden fault is found, and each sound step passes."""

import ast
import textwrap
from pathlib import Path

import pytest

from support import step_case
from torchrepro.model.cells.modes import MODES
from torchrepro.services.execution.runner import Job
from torchrepro.shared.messages.outcomes import Outcome

HERE = Path(__file__).parent
BOTH = ["cpu-onednn", pytest.param("cuda-cudnn-default", marks=pytest.mark.gpu)]


def names_in(file):
    functions = [
        e for e in ast.parse((HERE / file).read_text()).body if isinstance(e, ast.FunctionDef)
    ]
    return [each.name for each in functions if each.decorator_list]


def run(runner, file, name, mode):
    (case,) = (each for each in runner.cases(HERE / file) if each.name == name)
    return case.trigger, runner.run(Job(case, case.variants[0], MODES[mode]))


@pytest.mark.parametrize("mode", BOTH)
@pytest.mark.parametrize("name", names_in("planted_cases.py"))
def test_a_hidden_fault_is_wrong(runner, name, mode):
    signature, cell = run(runner, "planted_cases.py", name, mode)
    assert cell.outcome is Outcome.WRONG, (cell.message, cell.notes)
    assert cell.signature.startswith(signature) and len(cell.faults) == 1, cell.message


@pytest.mark.parametrize("mode", BOTH)
@pytest.mark.parametrize("name", names_in("healthy_cases.py"))
def test_a_sound_step_passes_and_says_if_it_is_unchecked(runner, name, mode):
    why, cell = run(runner, "healthy_cases.py", name, mode)
    assert (cell.outcome, cell.checked) == (Outcome.PASS, not why), (cell.message, cell.notes)
    assert why in " ".join(cell.notes)


@pytest.mark.parametrize("timed", [False, True])
def test_a_later_call_is_checked_with_timing_and_without(run_case, timed):
    body = "calls.append(1); y = y * (1 if len(calls) == 1 else 1.01)"
    cell = run_case(step_case(body, set_up="calls = []"), timed=timed)
    assert cell.signature == "y off by 1e-2" and "a later one was not" in cell.notes[0]
    raising = run_case(step_case("calls.pop()", set_up="calls = [1]"), timed=timed)
    assert raising.outcome is Outcome.ERROR


def test_the_last_timed_call_is_checked(run_case):
    body = "calls.append(1); y = y * (1 if len(calls) < 20 else 2)"
    assert run_case(step_case(body, set_up="calls = []"), timed=True).outcome is Outcome.WRONG


def test_a_formula_keeps_its_float64_result(run_case):
    source = """
    @case()
    def cancelling(make):
        x = make.tensor([1e-9, 2e-9, 3e-9])
        return lambda: {"y": (x.exp() - 1) if make.is_reference else x.expm1() * %s}
    """
    assert (run_case(source % 1).outcome, run_case(source % 1).checked) == (Outcome.PASS, True)
    assert run_case(source % 0).signature == "y off by 1e0"


SPOILT_KERNEL = f"""
__import__("sys").path.append({str(HERE.parent.parent)!r})
import spoiling

spoiling.spoil("softplus", spoiling.scaled(2), when=lambda y, *_: y.dtype in %s, hidden=True)

@case()
def soft(make):
    x = make.randn(32)
    return lambda: {{"y": F.softplus(x)}}
"""


def test_a_float64_kernel_that_stands_alone_is_not_believed(run_case):
    cell = run_case(SPOILT_KERNEL % "[torch.float64]")
    assert (cell.outcome, cell.checked) == (Outcome.PASS, True)
    assert (
        "float64 softplus stands alone against torch's decomposition and float32" in cell.notes[0]
    )


def test_a_fault_that_the_float64_kernel_shares_is_no_checked_pass(run_case):
    cell = run_case(SPOILT_KERNEL % "[torch.float32, torch.float64]")
    assert not cell.checked and "disagrees with torch's decomposition" in cell.notes[0]


def test_a_kernel_that_was_replaced_is_never_its_own_reference(run_case):
    source = SPOILT_KERNEL.replace("hidden=True", "hidden=False") % "[torch.float32, torch.float64]"
    assert run_case(source).signature == "y off by 1e0"


def test_the_reference_is_not_silently_in_float32(run_case):
    cell = run_case(SPOILT_KERNEL.replace("(x)}", "(x.float())}") % "[torch.float32]")
    assert cell.signature == "y off by 1e0"


@pytest.mark.gpu
def test_a_sound_gpu_kernel_is_not_blamed_for_the_cpus_fault(run_case):
    cell = run_case(SPOILT_KERNEL % "[torch.float32, torch.float64]", "cuda-native")
    assert cell.outcome is Outcome.PASS and "float64 on the GPU" in cell.notes[0]


def test_a_reference_that_changes_by_itself_is_inconclusive(run_case):
    cell = run_case(step_case("pass", set_up="x = x + int.from_bytes(os.urandom(2), 'big')"))
    assert (
        cell.outcome is Outcome.INCONCLUSIVE and "from one float64 run to the next" in cell.message
    )


def test_the_judges_own_warnings_are_not_recorded(run_case):
    set_up = "if make.is_reference: __import__('warnings').warn('of the reference')"
    assert run_case(step_case("pass", set_up=set_up)).warnings == ()


def test_an_assertion_checks_a_step_only_if_it_ran(run_case):
    cell = run_case(step_case("if len(y) > 99: assert False", options="reference=None"))
    assert not cell.checked and "no assertion ran" in cell.notes[0]


@pytest.mark.parametrize("mode", ["cpu-onednn", "cpu-native"])
@pytest.mark.parametrize("size", [8, 64])
def test_a_matrix_product_is_onednns_when_onednn_says_so(run_case, runner, size, mode):
    body = f"""
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        torch.ones({size}, {size}).bfloat16() @ torch.ones({size}, {size}).bfloat16()
    """
    cell = run_case(step_case(body), mode)
    assert cell.backend == ("onednn" if ",matmul," in runner.output else "native",)


def test_the_mode_without_tf32_overrules_an_inherited_setting(run_case):
    body = """
    from torchrepro.model.cells.modes import MODES
    from torchrepro.worker.backend import flags
    torch.backends.fp32_precision = "tf32"
    flags.apply(MODES["cuda-cudnn-no-tf32"])
    assert not flags.allows_tf32("conv") and not flags.allows_tf32("rnn")
    """
    assert run_case(step_case(body)).outcome is Outcome.PASS


def test_a_case_from_a_helpers_factory_is_listed_and_an_imported_one_is_not(project, runner):
    project.case(
        "def factory():\n"
        + textwrap.indent(step_case("pass", "made"), "    ")
        + "    return made\n"
        + step_case("pass", "theirs"),
        "helper.py",
    )
    path = project.case("from helper import factory, theirs\nmine = factory()")
    assert [each.name for each in runner.cases(path)] == ["mine"]


RNN = """
@case()
def recurrent(make):
    if hasattr(torch.backends.cudnn, "rnn"):
        torch.backends.cudnn.conv.fp32_precision = %r
        torch.backends.cudnn.rnn.fp32_precision = %r
    layer, x = make.module(nn.LSTM(64, 64)), make.randn(4, 16, 64)
    return lambda: {"y": layer(x)[0]}
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("conv", "rnn", "used"), [("ieee", "tf32", "tf32"), ("tf32", "ieee", "float32")]
)
def test_an_rnns_precision_follows_its_own_flag(run_case, conv, rnn, used):
    cell = run_case(RNN % (conv, rnn), "cuda-cudnn-default")
    assert (cell.outcome, cell.precision) == (Outcome.PASS, used)
