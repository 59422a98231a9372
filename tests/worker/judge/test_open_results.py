"""Where torch leaves a result open, any right one passes and a wrong one still fails."""

import pytest
import torch

import spoiling
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.worker.ops import judging
from torchrepro.worker.tensors import storages


@pytest.mark.parametrize(("index", "outcome"), [(1, "pass"), (2, "pass"), (0, "wrong")])
def test_nanmedian_may_name_any_of_equal_values(index, outcome):
    x = torch.tensor([[1.0, 2.0, 2.0, 3.0, 2.0]])
    pending = judging.before(torch.ops.aten.nanmedian.dim, (x, 1), {})
    assert pending.judge((torch.tensor([2.0]), torch.tensor([index]))).outcome.value == outcome


@pytest.mark.parametrize(("dtype", "is_checked"), [(torch.float32, True), (torch.complex64, False)])
def test_only_complex_pivots_are_left_open(dtype, is_checked):
    x = torch.randn(3, 3, dtype=dtype)
    assert judging.judge_whole(torch.linalg.lu_factor, (x,), {}).checked == is_checked


@pytest.mark.parametrize("length", [7, 100, 4097])
def test_the_spectrum_of_a_constant_is_no_fault(length):
    x = torch.full((length,), 4.6)
    arguments = (x, [0], 0, True)
    pending = judging.before(torch.ops.aten._fft_r2c.default, arguments, {})
    assert pending.judge(torch.fft.rfft(x)).outcome is Outcome.PASS
    assert pending.judge(torch.fft.rfft(x) + length / 100).outcome is Outcome.WRONG


@pytest.mark.parametrize(("index", "outcome"), [(1, "pass"), (4, "pass"), (2, "wrong")])
def test_mode_may_name_any_of_the_commonest_values(index, outcome):
    x = torch.tensor([[1, 1, 2, 3, 3]])
    pending = judging.before(torch.ops.aten.mode.default, (x, 1), {})
    assert pending.judge((x[:, index].clone(), torch.tensor([index]))).outcome.value == outcome


@pytest.mark.parametrize(
    ("before", "after", "is_touched"),
    [(-torch.nan, torch.nan, False), (-0.0, 0.0, False), (torch.nan, 0.0, True), (1.0, 2.0, True)],
)
def test_a_16_bit_neighbour_may_be_rewritten_with_its_own_value(before, after, is_touched):
    memory = torch.full((4,), before, dtype=torch.float16)
    around = storages.GuardBytes([memory[::2]])
    memory[0], memory[1] = 5.0, after
    assert bool(storages.touched({"out": around})) == is_touched


@pytest.mark.parametrize(
    ("function", "faulty"),
    [
        (lambda x, y: (2 * x + 0 * y, None), ["output1"]),
        (lambda x, y: (2 * x.detach() + 0 * y, x.detach()), ["grad_x"]),
        (lambda x, y: (2 * x, x.detach()), []),
    ],
)
def test_a_missing_result_is_wrong_and_a_missing_gradient_is_zero(function, faulty):
    def reference(x, y):
        return 2 * x + 0 * y, x.detach()

    given = [torch.randn(3, requires_grad=True) for _ in range(2)]
    found = judging.judge_whole(function, given, {}, reference=reference)
    assert found.checked and [each.output for each in found.faults] == faulty


@pytest.mark.parametrize("function", [torch.linalg.eigh, torch.linalg.svd, torch.linalg.qr])
def test_a_factorisation_into_out_may_have_any_phases(function):
    for seed in range(20):
        x = torch.randn(5, 5, dtype=torch.complex64, generator=torch.manual_seed(seed))
        out = tuple(map(torch.zeros_like, function(x)))
        found = judging.judge_whole(function, (x,), {"out": out})
        assert (found.outcome, found.checked) == (Outcome.PASS, True), seed


@pytest.mark.parametrize(("factor", "outcome"), [(-1, "pass"), (2, "wrong")])
def test_eigenvectors_in_out_may_change_their_sign_and_not_their_length(factor, outcome):
    x, out = torch.randn(4, 4), {"eigenvalues": torch.zeros(4), "eigenvectors": torch.zeros(4, 4)}
    eigh = torch.ops.aten._linalg_eigh.eigenvalues
    pending = judging.before(eigh, (x,), out)
    values, vectors = eigh(x, **out)
    assert pending.judge((values, vectors.mul_(factor))).outcome.value == outcome


@pytest.mark.parametrize(("column", "is_touched"), [(2, False), (5, True)])
def test_the_gaps_of_a_view_that_is_too_long_to_copy_are_watched(monkeypatch, column, is_touched):
    monkeypatch.setattr(storages, "_MOST_COPIED_BYTES", 64)
    memory = torch.randn(1000, 8)
    around = storages.GuardBytes([memory[:, :4]])
    memory[:, :4] = torch.randn(1000, 4)
    memory[500, column] += 1
    assert bool(storages.touched({"out": around})) == is_touched


@pytest.mark.parametrize(("is_training", "outcome"), [(False, "pass"), (True, "wrong")])
def test_a_norms_saved_statistics_are_owed_only_in_training(is_training, outcome):
    """Outside training CUDA fills them, and the CPU leaves them empty."""
    x, (weight, mean, variance) = torch.randn(4, 3, requires_grad=True), torch.rand(3, 3)
    given = (x, weight, None, mean, variance, is_training, 0.1, 1e-5)
    with spoiling.spoilt("native_batch_norm", lambda y: y + 1, place=1):
        found = judging.judge_whole(torch.native_batch_norm, given, {})
    assert found.outcome.value == outcome


@pytest.mark.gpu
def test_results_that_only_cuda_gives_are_judged():
    x, (weight, mean, variance) = torch.randn(4, 3).cuda(), torch.rand(3, 3).cuda()
    given = (x.requires_grad_(), weight, None, mean, variance, False, 0.1, 1e-5)
    assert judging.judge_whole(torch.native_batch_norm, given, {}).checked
    counted = (torch.tensor([0, 3, 3], dtype=torch.int32).cuda(), 4, 0, 3)
    pending = judging.before(torch.ops.aten.histc.default, counted, {})
    assert pending.judge(torch.histc(*counted)).checked
    pending = judging.before(torch.ops.aten.histc.default, counted, {})
    assert pending.judge(torch.histc(*counted).flip(0)).outcome is Outcome.WRONG
