"""Cases on several ranks, with real gloo processes."""

import dataclasses
import time

import pytest

from support import is_gone, wait_for
from torchrepro import case
from torchrepro.model.cells.modes import MODES
from torchrepro.services.execution import turns
from torchrepro.services.execution.machine import Machine
from torchrepro.shared.messages.case_info import VariantInfo
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Device, Stack


def summing(before="pass", after="pass", ranks=2):
    return f"""
    import torch.distributed as dist
    @case(ranks={ranks})
    def summed(make):
        rows = make.randn({ranks}, 8)
        def step():
            if make.is_reference:
                return {{"total": rows.sum(0), "own": rows[make.rank]}}
            total = rows[make.rank].clone()
            {before}
            dist.all_reduce(total)
            {after}
            return {{"total": total, "own": rows[make.rank]}}
        return step
    """


def test_every_rank_is_judged(run_case):
    sound = run_case(summing(ranks=3))
    assert (sound.outcome, sound.checked) == (Outcome.PASS, True), sound.message
    spoilt = run_case(summing(after="total[0] += make.rank"))
    assert spoilt.outcome is Outcome.WRONG
    assert spoilt.signature.startswith("total_rank1 off by") and len(spoilt.faults) == 1


@pytest.mark.parametrize(
    ("ending", "outcome", "words"),
    [
        ("raise KeyError('lost')", Outcome.ERROR, "KeyError: 'lost'\non rank 1"),
        ("assert not make.rank, 'apart'", Outcome.WRONG, "apart\non rank 1"),
        ("ctypes.string_at(0)", Outcome.CRASH, "SIGSEGV in the step\nUnable to go on without"),
        ("os._exit(0)", Outcome.CRASH, "without rank 1"),
    ],
)
def test_a_rank_that_ends_does_not_hang_the_collective(run_case, ending, outcome, words):
    cell = run_case(summing(before=f"if make.rank: {ending}"), timeout=60)
    assert cell.outcome is outcome and words in cell.message, cell.message


def test_a_rank_that_waits_for_ever_ends_with_rank_0(run_case, project):
    note = f"open({str(project.path / 'pid')!r}, 'w').write(str(os.getpid()))"
    waits = f"({note}, dist.barrier(), time.sleep(600)) if make.rank else (dist.barrier(), 1 / 0)"
    cell = run_case(summing(before=waits))
    assert (cell.outcome, cell.signature) == (Outcome.ERROR, "ZeroDivisionError: division by zero")
    wait_for(lambda: is_gone(int((project.path / "pid").read_text())))


@pytest.mark.long
def test_rank_0_does_not_wait_for_ever_outside_gloo(run_case):
    started = time.monotonic()
    cell = run_case(summing(before="1 / 0 if make.rank else time.sleep(600)"))
    assert cell.outcome is Outcome.CRASH and "ZeroDivisionError" in cell.message
    assert time.monotonic() - started < 60


def test_a_reference_that_communicates_is_no_pass(run_case):
    cell = run_case(summing().replace("if make.is_reference:", "if False:"))
    assert cell.outcome is Outcome.INCONCLUSIVE and "in the reference" in cell.message


@pytest.mark.long
def test_it_is_timed_and_exported(project, run_case):
    assert run_case(summing(), timed=True).timing.median_s > 0
    path = project.case(summing(after="total[0] += make.rank"))
    project.cli("export", path, "--mode", "cpu-native", "--out", "repro.py")
    assert "AssertionError: total_rank1" in project.finish(project.start("repro")).err


@pytest.mark.gpu
def test_nccl_runs_where_there_are_two_gpus(run_case, runner):
    cell = run_case(summing(), "cuda-native")
    assert cell.outcome is (Outcome.PASS if runner.machine.gpus[1:] else Outcome.SKIP), cell.message


def test_each_rank_gets_a_gpu_of_its_own():
    gpus = tuple(Device(f"gpu {n}", 80, 80, "H100", str(n)) for n in range(3))
    machine = Machine(Stack("2.11.0", gpu="H100"), "", gpus, None, (), host=turns.host())
    pair, mode = VariantInfo(ranks=2), MODES["cuda-native"]
    assert machine.obstacle(pair, mode) is None
    lone = dataclasses.replace(machine, gpus=gpus[:1])
    assert "a GPU for each of its 2 ranks" in lone.obstacle(pair, mode).message
    with turns.reserve(gpus[:1], 80), turns.reserve_several(gpus, 2, 1) as taken:
        assert taken == list(gpus[1:])


@pytest.mark.parametrize("options", [{"ranks": 0}, {"ranks": 2.5}, {"ranks": 2, "compiled": True}])
def test_a_slip_in_ranks_is_refused(options):
    with pytest.raises(ValueError, match="ranks"):
        case(**options)
