"""Sound programs whose results are small, huge or coarse, because the program asked for that."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import judging_support as judged
import spoiling
import torchrepro
from checking_support import first_look
from torchrepro.worker.judge.subjects.call import CallSubject
from torchrepro.worker.ops import judging

on_a_gpu = pytest.mark.gpu


def tail_of_gelu():
    x = torch.linspace(-9, -3, 200).requires_grad_()
    F.gelu(x).sum().backward()


def long_dot_product_that_cancels():
    x = torch.randn(20_000)
    y = torch.randn(20_000)
    torch.dot(x, y - x * (torch.dot(x, y) / torch.dot(x, x)))


def bias_gradient_of_a_norm_before_a_norm():
    layers = nn.Sequential(nn.LayerNorm(48), nn.BatchNorm1d(48)).bfloat16()
    layers(torch.randn(64, 48).bfloat16()).backward(torch.randn(64, 48).bfloat16())


def softmax_over_rows_that_are_all_masked():
    scores = torch.randn(3, 12, 12).bfloat16().requires_grad_()
    is_hidden = torch.ones(12, 12).triu(1).bool() | (torch.arange(12) < 4)
    mask = is_hidden * torch.finfo(torch.float32).min
    with torch.autocast("cpu", torch.bfloat16):
        F.softmax(scores + mask, -1, dtype=torch.float32)[:, 4:].pow(2).sum().backward()


def average_of_tied_weights():
    tied, other = torch.randn(2, 8)
    torch._foreach_lerp_([tied, other, tied.detach()], list(torch.randn(3, 8)), 0.1)


def padding_under_the_lowest_float():
    query, key, value = (e.requires_grad_() for e in torch.randn(3, 1, 2, 6, 8))
    mask = torch.full((6, 6), torch.finfo(torch.float32).min).triu(1)
    mask[:, :2] = mask.min()
    F.scaled_dot_product_attention(query, key, value, mask)[:, :, 2:].sum().backward()


def quantile_of_ties():
    torch.randint(3, (8, 40)).float().requires_grad_().quantile(0.3, 1).sum().backward()


def components_beyond_the_rank():
    for seed in range(6):
        torch.manual_seed(seed)
        torch.pca_lowrank(torch.randn(20, 3) @ torch.randn(3, 12), 5)


def attention_that_sees_one_key():
    for _ in range(8):
        query, key, value = (e.requires_grad_() for e in torch.randn(3, 4, 2, 6, 8) * 5)
        y = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        y.backward(torch.randn_like(y))


def norms_of_equal_values():
    x = torch.linspace(1, 9, 8).view(8, 1, 1).expand(8, 8, 7).contiguous()
    for dtype in (torch.float32, torch.bfloat16):
        F.layer_norm(x.to(dtype), [7])
        F.group_norm(x.to(dtype), 2)
        F.batch_norm(x.transpose(0, 1).contiguous().to(dtype), None, None, training=True)


def gradients_that_finite_differences_cannot_see():
    F.gelu(torch.tensor(-8.4, requires_grad=True)).backward()
    F.layer_norm(torch.full((1,), 7.3, requires_grad=True), [1], torch.full((1,), 5.1)).backward()


def attention_over_values_of_one_sign():
    for _ in range(8):
        query, key, value = ((torch.rand(1, 1, e, 32) + 0.3).half() for e in (1, 7, 7))
        y = F.scaled_dot_product_attention(query.requires_grad_(), key, value)
        y.backward(torch.randn_like(y))


def sinc_at_whole_numbers():
    torch.sinc(torch.arange(1, 9))


def gradient_of_an_exponential_that_overflows():
    torch.full((8,), 11.2).half().requires_grad_().exp().backward(torch.ones(8).half())


def distances_of_points_to_themselves():
    x = torch.randn(40, 16, requires_grad=True)
    torch.cdist(x, x).sum().backward()


def complex_numbers_and_their_conjugates():
    for length in (1, 3, 9):
        z = torch.randn(length, dtype=torch.complex64)
        (z * z.conj(), z / z, z.mul_(z.conj().clone()))


def sorted_by_class(rows, columns):
    """Each column's first half has one sign, and its second half cancels that."""
    signs = torch.linspace(1, -1, rows).sign().unsqueeze(1)
    values = torch.randn(rows, columns) * 0.3 + signs * torch.randn(columns)
    return values - values.mean(0)


def gradients_of_a_batch_that_is_sorted_by_class():
    upstream, x = sorted_by_class(400, 128), torch.randn(400, 128)
    weight, bias = (each.requires_grad_() for each in torch.randn(2, 128))
    F.batch_norm(x, None, None, weight, bias, training=True).backward(upstream)
    F.layer_norm(x, [128], weight, bias).backward(upstream)
    F.linear(x * 0.01 + 1, torch.randn(128, 128, requires_grad=True)).backward(upstream)
    F.embedding(torch.zeros(400).long(), torch.randn(4, 128, requires_grad=True)).backward(upstream)


def means_of_what_is_centred_already():
    for x in (*torch.randn(4, 8, 256), *torch.randn(4, 98, 256), sorted_by_class(2000, 256)):
        weight = torch.ones(256, requires_grad=True)
        for _ in range(2):
            x = F.batch_norm(x, torch.zeros(256), torch.ones(256), weight, training=True)


def gradients_of_flat_images_that_cancel_over_the_batch():
    for dtype, side in ((torch.float32, 64), (torch.bfloat16, 24)):
        x = (torch.rand(1, 3, 1, 1) + 1).expand(4, 3, side, side).contiguous()
        y = F.conv2d(x.to(dtype), torch.randn(32, 3, 3, 3).to(dtype).requires_grad_())
        upstream = torch.randn(4, 32, 1, 1)
        upstream = (upstream - upstream.mean(0) * 0.99).expand_as(y)
        y.backward((upstream + (dtype == torch.bfloat16) * torch.randn_like(y) / 3).to(dtype))


def equal_gradients_of_opposite_samples():
    x = torch.randn(1, 300, 1, 1)
    weight = torch.randn(30, 300, 1, 1, requires_grad=True)
    y = F.conv2d(torch.cat([x, x * -1.0000002]), weight)
    y.backward(torch.cat([torch.randn(1, 30, 1, 1)] * 2))


def sums_in_float16():
    if not hasattr(torch._C, "_set_cublas_allow_fp16_accumulation"):
        pytest.skip("the flag came with torch 2.7")
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        left, right = torch.rand(2, 256, 8192, device="cuda").half()
        left @ (right.T / 64)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


def tf32_inside_other_operators():
    before, x = torch.get_float32_matmul_precision(), torch.randn(192, 96, device="cuda")
    torch.set_float32_matmul_precision("high")
    try:
        torch.cdist(x, x.flip(0) / 2)
        torch.linalg.pinv(x)
        torch.linalg.matrix_exp(x[:96] / 10)
        F.bilinear(x, x, torch.randn(16, 96, 96, device="cuda"))
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize(
    "program",
    [
        tail_of_gelu,
        long_dot_product_that_cancels,
        bias_gradient_of_a_norm_before_a_norm,
        softmax_over_rows_that_are_all_masked,
        attention_that_sees_one_key,
        norms_of_equal_values,
        gradients_that_finite_differences_cannot_see,
        attention_over_values_of_one_sign,
        sinc_at_whole_numbers,
        gradient_of_an_exponential_that_overflows,
        distances_of_points_to_themselves,
        complex_numbers_and_their_conjugates,
        gradients_of_a_batch_that_is_sorted_by_class,
        means_of_what_is_centred_already,
        gradients_of_flat_images_that_cancel_over_the_batch,
        equal_gradients_of_opposite_samples,
        average_of_tied_weights,
        padding_under_the_lowest_float,
        quantile_of_ties,
        components_beyond_the_rank,
        pytest.param(sums_in_float16, marks=on_a_gpu),
        pytest.param(tf32_inside_other_operators, marks=on_a_gpu),
    ],
)
def test_a_sound_program_has_no_finding(program, tmp_path):
    torch.manual_seed(0)
    with torchrepro.check(tmp_path, every_call=True) as report:
        program()
    assert report.findings == [] and report.coverage["checked"]
    assert not [e for e in report.coverage["unchecked"] if "could not be computed" in e["reason"]]


@pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
@pytest.mark.parametrize(
    ("program", "kernel"),
    [
        (average_of_tied_weights, "_foreach_lerp_.Scalar"),
        (padding_under_the_lowest_float, "_scaled_dot_product_flash_attention_for_cpu_backward"),
        (quantile_of_ties, "lerp_.Tensor"),
        (quantile_of_ties, "scatter_add_"),
        (components_beyond_the_rank, "_linalg_svd"),
    ],
)
def test_what_is_left_open_hides_no_fault_beside_it(program, kernel):
    torch.manual_seed(0)
    place = int(program is average_of_tied_weights)
    with spoiling.spoilt(kernel, spoiling.scaled(1.003), place=place), first_look() as answer:
        program()
    assert answer["status"] == 1


def test_a_loss_that_reads_rows_under_the_lowest_float_gets_a_wrong_gradient():
    query, key, value = (e.requires_grad_() for e in torch.randn(3, 1, 2, 6, 8))
    mask = torch.full((6, 6), torch.finfo(torch.float32).min)
    y = F.scaled_dot_product_attention(query, key, value, mask)
    is_wrong = not torch.allclose(torch.autograd.grad(y.sum(), value)[0], torch.ones(()))
    with first_look() as answer:
        F.scaled_dot_product_attention(query, key, value, mask).sum().backward()
    assert answer["status"] == is_wrong


def test_a_converged_layer_is_right_in_a_graph_and_wrong_at_the_scale_of_its_terms():
    x = torch.randn(1, 16, generator=torch.manual_seed(0)).expand(4, 16)
    weight = torch.randn(1, 16)
    args = [x, weight, -F.linear(x[0], weight)]
    assert judged.as_graph(F.linear, args, lambda x, w, b: (x * w).sum(1, True) + b) == "right"
    assert judged.as_graph(F.linear, args, lambda *given: F.linear(*given) + 1e-4) == "wrong"


@pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
def test_the_tail_of_gelu_may_be_off_by_a_rounding_of_its_terms_and_no_more():
    args = [torch.linspace(-6, -4, 200)]
    with spoiling.spoilt("gelu", lambda y: y - 1e-5):
        assert judged.as_operators(F.gelu, args) == "wrong"


def test_a_case_may_make_its_own_reference_wider():
    def case(make):
        return lambda: {"y": torch.ones(9).to(torch.double if make.is_reference else torch.half)}

    assert judged.of_case(case) == "right"


def test_zeros_among_the_terms_of_a_product_earn_it_no_allowance():
    rows = F.one_hot(torch.arange(8), 8192).float()
    args = [rows, torch.rand(8192, 8).round(decimals=2) + 1]
    assert judged.as_graph(torch.mm, args, lambda a, b: (a @ b) * 1.0002) == "wrong"


@pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
def test_a_norm_of_equal_values_may_be_off_by_a_few_roundings_of_its_terms_and_no_more():
    args = [torch.ones(4, 8), [8]]  # Its terms are 316, and one rounding of them is 2e-5.
    with spoiling.spoilt("native_layer_norm", lambda y: y + 3e-4):
        assert judged.as_operators(F.layer_norm, args) == "wrong"


@pytest.mark.parametrize(
    ("function", "value", "verdict"),
    [
        (torch.log, -1.0, "right"),
        (torch.neg, torch.nan, "right"),
        (F.silu, -torch.inf, "nan_in_reference"),
        (torch.special.erfcx, torch.nan, "nan_in_reference"),
    ],
)
def test_a_nan_in_float64_too_is_right_only_where_ieee_754_asks_for_it(function, value, verdict):
    assert judged.as_operators(function, [torch.tensor([value, 2.0])]) == verdict


@pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
def test_autocast_reaches_the_products_inside_a_bilinear_layer():
    args = [torch.randn(each, requires_grad=True) for each in [(6, 16), (6, 16), (4, 16, 16)]]
    with torch.autocast("cpu", torch.bfloat16):
        assert judged.as_composite(F.bilinear, args) == "right"
    with spoiling.spoilt("_trilinear", spoiling.rounded_to(torch.bfloat16)):
        assert judged.as_composite(F.bilinear, args) == "wrong"


@pytest.mark.parametrize(("error", "verdict"), [(0.0, "right"), (1e-3, "wrong")])
def test_a_bicubic_grids_gradient_cancels_beyond_a_repeated_border(error, verdict):
    torch.manual_seed(0)
    image, grid = torch.randn(1, 3, 6, 6), torch.rand(1, 8, 8, 2) * 8 - 4
    args = (torch.randn(1, 3, 8, 8), image, grid, 2, 1, False, [True, True])
    backward = torch.ops.aten.grid_sampler_2d_backward.default
    of_image, of_grid = backward(*args)
    found = judging.before(backward, args, {}).judge((of_image, of_grid + error))
    assert judged.word(found) == verdict


@pytest.mark.parametrize(("error", "verdict"), [(0.0, "right"), (3e-6, "wrong")])
def test_a_number_times_its_conjugate_is_real_to_a_rounding_of_its_size(error, verdict):
    z = torch.randn(3, dtype=torch.complex64, generator=torch.manual_seed(0))
    args = (z, z.conj().resolve_conj())
    pending = judging.before(torch.ops.aten.mul.Tensor, args, {})
    assert judged.word(pending.judge(torch.mul(*args) * (1 + error * 1j))) == verdict


@pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
def test_the_gradient_of_distances_is_checked_beside_its_poles():
    x = torch.randn(40, 16, generator=torch.manual_seed(0), requires_grad=True)
    with spoiling.spoilt("masked_fill_.Scalar", spoiling.scaled(1.001)):
        assert judged.as_composite(lambda x: torch.cdist(x, x), [x]) == "wrong"


@pytest.mark.parametrize(
    ("is_sorted", "error", "verdict"),
    [(True, 2e-3, "right"), (True, 2e-2, "wrong"), (False, 2e-3, "wrong")],
)
def test_only_the_order_of_its_terms_earns_a_sum_the_rounding_of_its_partial_sums(
    is_sorted, error, verdict
):
    torch.manual_seed(0)
    terms = sorted_by_class(4000, 16) + 0.003
    terms = terms if is_sorted else terms[torch.randperm(4000)]
    args = (torch.rand(1, 4000) / 100 + 1, terms)
    got = torch.mm(*args) + terms.abs().mean(0) * torch.randn(16).sign() * error
    pending = judging.before(torch.ops.aten.mm.default, args, {})
    assert judged.word(pending.judge(got)) == verdict


@pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
def test_the_mean_of_a_centred_input_may_be_off_by_roundings_of_its_terms_and_no_more():
    x = torch.randn(98, 256, generator=torch.manual_seed(0))
    args = [x - x.mean(0), None, None, None, None, True, 0.1, 1e-5]
    assert judged.as_operators(torch.native_batch_norm, args) == "right"
    with spoiling.spoilt("native_batch_norm", lambda mean: mean + 3e-7, place=1):
        assert judged.as_operators(torch.native_batch_norm, args) == "wrong"


@pytest.mark.parametrize(("error", "verdict"), [(0.0, "unmodelled_rounding"), (0.03, "wrong")])
def test_a_product_with_no_room_to_be_measured_may_round_as_its_outliers_do(
    error, verdict, monkeypatch
):
    def product(a, b):
        y = a @ b
        y[0, 0] += error * y[:, 0].abs().max()
        return y

    torch.manual_seed(0)
    args = [torch.randn(2000, 64), torch.randn(64, 128)]
    args[0][0], args[1][:, 0] = args[0][0] / 100, args[1][:, 0] * 500
    monkeypatch.setattr(CallSubject, "most_bytes", 0)
    with torch.autocast("cpu", torch.bfloat16):
        assert judged.as_graph(torch.mm, args, product) == verdict


@pytest.mark.parametrize(("error", "verdict"), [(0.0, "right"), (1e-3, "wrong")])
def test_equal_terms_that_cancel_late_are_judged_at_the_size_of_their_partial_sums(error, verdict):
    torch.manual_seed(0)
    values = torch.randn(4, 32)
    terms = (values - values.mean(0) * 0.99).repeat_interleave(900, 0)
    args = (torch.rand(1, 3600) / 1e6 + 1, terms)
    pending = judging.before(torch.ops.aten.mm.default, args, {})
    got = torch.mm(*args) + error * terms.cumsum(0).abs().amax(0)
    assert judged.word(pending.judge(got)) == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "right"), (1.03, "wrong")])
def test_a_cpu_adds_a_weights_gradient_in_16_bits_sample_by_sample(factor, verdict):
    torch.manual_seed(0)
    shapes = [(128, 16, 6, 6), (128, 8, 8, 8), (16, 8, 3, 3)]
    options = (None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [False, True, False])
    args = (*(torch.randn(each).bfloat16() for each in shapes), *options)
    backward = torch.ops.aten.convolution_backward.default
    with torch.backends.mkldnn.flags(enabled=False):
        _, of_weight, _ = backward(*args)
    found = judging.before(backward, args, {}).judge((None, of_weight * factor, None))
    assert judged.word(found) == verdict
