import random

import pytest

from torchrepro.model.changes import steps


def history(seed, levels, noise, spikes=0.0):
    """Log-normal noise, and nights on which the machine was busy."""
    draw = random.Random(seed)
    return [
        level
        * draw.lognormvariate(0, noise)
        * (draw.uniform(1.3, 3) if draw.random() < spikes else 1)
        for level in levels
    ]


def settled(times):
    return [step for step in steps.find(times) if step.settled]


@pytest.mark.parametrize(("noise", "spikes"), [(0.02, 0), (0.1, 0), (0.25, 0), (0.05, 0.03)])
def test_a_noisy_year_without_a_step_rarely_shows_one(noise, spikes):
    alarms = sum(bool(settled(history(seed, [1.0] * 365, noise, spikes))) for seed in range(200))
    assert alarms <= (4 if spikes else 0)


@pytest.mark.parametrize(("ratio", "noise"), [(1.25, 0.05), (0.8, 0.05), (1.5, 0.1), (2.5, 0.25)])
def test_a_step_is_found_where_it_is_among_noise_and_spikes(ratio, noise):
    hits = 0
    for seed in range(200):
        at = random.Random(seed).randrange(20, 345)
        found = settled(history(seed, [1.0] * at + [ratio] * (365 - at), noise, 0.02))
        hits += (
            len(found) == 1 and abs(found[0].at - at) <= 3 and 0.8 < found[0].ratio / ratio < 1.2
        )
    assert hits >= 190


def test_a_slowdown_that_came_and_went_is_two_steps():
    found = steps.find(history(0, [1.0] * 200 + [1.5] * 10 + [1.0] * 155, 0.03))
    assert [(step.at, round(step.ratio, 1)) for step in found] == [(200, 1.5), (210, 0.7)]


def test_a_small_shift_is_no_step_however_quiet_the_machine():
    assert steps.find(history(0, [1.0] * 100 + [1.08] * 100, 0.002)) == []


@pytest.mark.parametrize(("nights", "is_settled"), [(1, False), (2, False), (3, True), (9, True)])
def test_a_jump_shows_at_once_and_settles_in_three_runs(nights, is_settled):
    (step,) = steps.find(history(1, [1.0] * 30 + [2.0] * nights, 0.03))
    assert (step.at, step.settled) == (30, is_settled)


def test_last_night_is_no_jump_if_earlier_nights_or_its_own_samples_scatter_as_far():
    assert steps.find([1.0] * 10 + [2.0] + [1.0] * 10 + [2.0]) == []
    assert steps.find([1.0, 1.6], spread=0.5) == []
    assert len(steps.find([1.0, 1.6], spread=0.05)) == 1
    assert steps.find([1.0]) == steps.find([]) == []
