"""Summing a step's kernels. Only the last test needs a GPU."""

import pytest

from torchrepro.worker.backend import device_time
from torchrepro.worker.backend.device_time import DeviceTime, Launch

ADD = "void at::native::elementwise<4, at::native::Add<float> >(int, float*)"
PRODUCTS = """
@case(variants={"two": {"n": 2}, "four": {"n": 4}, "none": {"n": 0}}, reference=None)
def products(make, n):
    x = make.randn(2048, 2048)
    def step():
        time.sleep(0.02)
        with torch.profiler.record_function("not a kernel"):
            ys = [x @ x for _ in range(n)]
        return {"y": ys[0][0] if ys else x[0]}
    return step
"""


def test_launches_are_dealt_among_the_calls_without_the_hosts_copies():
    calls = [[Launch(ADD, 1), Launch("gemm", gemm), Launch(ADD, 2)] for gemm in (10, 90, 11)]
    launches = [each for call in calls for each in call]
    found = device_time.by_call([Launch("Memcpy DtoH (Device -> Pageable)", 50), *launches], 3)
    assert found.samples == [13, 93, 14]
    assert list(found.longest.items()) == [("gemm", 11), ("elementwise<4, Add<float> >", 3)]


@pytest.mark.parametrize("launches", [[], [Launch("k", 0)] * 3, [Launch("k", 1)] * 5])
def test_an_empty_or_incomplete_profile_gives_no_time(launches):
    assert device_time.by_call(launches, 3) is None


def test_long_steps_and_those_of_many_operators_are_profiled_less():
    steps = [(0.001, 50), (0.08, 50), (2, 50), (0.01, 50_000), (0.01, 500_000)]
    assert [device_time.calls_for(*each, in_full=True) for each in steps] == [5, 3, 1, 1, 0]
    assert [device_time.calls_for(*each, in_full=False) for each in steps] == [5, 1, 1, 1, 0]


STEADY = DeviceTime([0.01, 0.01001, 0.015, 0.01002, 0.02], {})
HELD_UP = DeviceTime([0.01, 0.0102, 0.015, 0.01002, 0.02], {})
BESIDE_A_NEIGHBOUR = STEADY._replace(was_calm=False)
ONE_CALL = DeviceTime([0.03], {})


@pytest.mark.parametrize(
    ("takes", "step_s", "again"),
    [
        ([], 2, True),
        ([STEADY], 0.01, False),
        ([HELD_UP], 0.01, True),
        ([BESIDE_A_NEIGHBOUR, HELD_UP], 0.01, True),
        ([BESIDE_A_NEIGHBOUR, STEADY], 0.01, False),
        ([HELD_UP] * 3, 0.01, False),
        ([DeviceTime([1e-5] * 5, {}, was_calm=False)], 0.01, False),
        ([ONE_CALL], 0.03, True),
        ([ONE_CALL] * 2, 0.03, False),
        ([ONE_CALL], 2, False),
    ],
)
def test_a_profile_is_taken_again_if_a_neighbour_may_have_cut_in(takes, step_s, again):
    assert device_time.needs_another(takes, step_s) is again


@pytest.mark.gpu
def test_kernel_time_follows_the_kernels_and_not_the_host(run_case):
    two, four, none = (
        run_case(PRODUCTS, "cuda-native", each, timed=True).timing
        for each in ("two", "four", "none")
    )
    print(two, four, sep="\n")
    assert 0 < two.device_s < two.median_s - 0.015
    assert four.device_s / two.device_s == pytest.approx(2, rel=0.15)
    assert sum(two.kernels_s.values()) == pytest.approx(two.device_s, rel=0.05)
    assert "not a kernel" not in two.kernels_s
    assert none.device_s is None
