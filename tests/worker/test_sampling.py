"""Which later calls `check` looks at again, on a clock that the test keeps."""

from collections import Counter

import pytest

from torchrepro.worker.observers.checker import sampling

CHECK_S = {f"operator{number}": 0.0005 * number for number in range(40)}


def simulate(steps, step_s=0.03, watching_s=0.1, check_s=CHECK_S):
    """The later steps' time against a plain run's, and how often each operator was checked."""
    sampler, now, checks, is_seen = sampling.Sampler(), 0.0, Counter(), False
    sampler.budget = sampling.GPU
    for step in range(steps + 1):
        is_seen = sampler.begin_step(step, now, last_was_seen=is_seen) or step < 2
        now += step_s + watching_s * is_seen
        for operator in [*CHECK_S] * 3 if is_seen else ():
            if sampler.takes(operator) or not step:
                sampler.checked(operator, check_s[operator])
                now += check_s[operator]
                checks[operator] += bool(step)
        now *= bool(step)
    return now / (steps * step_s), checks


@pytest.mark.parametrize("steps", [200, 2000])
def test_later_checks_keep_to_their_share(steps):
    ratio, checks = simulate(steps)
    assert 1.02 < ratio < 1.15 and checks.total() > 10


@pytest.mark.parametrize(("steps", "times"), [(sampling.SWEPT_STEP, 1), (2000, 3)])
def test_every_operator_is_checked_again_even_in_a_short_run(steps, times):
    _, checks = simulate(steps)
    assert min(checks[each] for each in CHECK_S) >= times


def test_the_step_that_is_watched_for_news_counts_towards_the_share():
    assert simulate(2000, watching_s=1.0)[0] < 1.08


def test_a_long_run_keeps_to_its_share_even_if_one_check_of_each_is_dear():
    ratio, checks = simulate(2000, check_s={name: 4 * each for name, each in CHECK_S.items()})
    assert 1.02 < ratio < 1.15 and checks.total() > 10
    assert min(checks[each] for each in CHECK_S) >= 1
