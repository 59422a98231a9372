"""The search, over every pattern of answers; and ranges of versions."""

import itertools
import math
import random

import pytest

from torchrepro.model import versions
from torchrepro.model.changes.search import Likeness, narrow
from torchrepro.model.errors import UserError

OLD, NEW, UNKNOWN = Likeness


def searched(pattern):
    asked = []
    low, high = narrow(0, len(pattern) - 1, lambda place: asked.append(place) or pattern[place])
    assert len(asked) == len(set(asked))
    assert (pattern[low], pattern[high]) == (OLD, NEW)
    assert low < high
    assert all(pattern[place] is UNKNOWN and place in asked for place in range(low + 1, high))
    return low, high, asked


@pytest.mark.parametrize("inner", range(9))
def test_every_pattern_ends_at_a_true_boundary(inner):
    for middle in itertools.product(Likeness, repeat=inner):
        searched([OLD, *middle, NEW])


def test_it_asks_no_more_than_a_binary_search():
    for length in range(2, 70):
        for flip in range(1, length):
            _, high, asked = searched([OLD] * flip + [NEW] * (length - flip))
            assert high == flip
            assert len(asked) <= math.ceil(math.log2(length - 1))


def test_on_long_ladders_with_gaps_it_finds_the_tightest_range():
    draw = random.Random(0)
    for _ in range(500):
        length, share = draw.randint(3, 300), draw.random()
        flip = draw.randint(1, length - 1)
        pattern = [OLD] * flip + [NEW] * (length - flip)
        pattern[1:-1] = [UNKNOWN if draw.random() < share else each for each in pattern[1:-1]]
        last_old = max(place for place, each in enumerate(pattern) if each is OLD)
        assert searched(pattern)[:2] == (last_old, pattern.index(NEW))


RELEASES = ["2.10.0", "2.1.0", "2.1.2", "2.3.0", "2.3.1", "2.9.1"]


@pytest.mark.parametrize(
    ("words", "found"),
    [
        ("2.1..2.3", ["2.1.0", "2.1.2", "2.3.0", "2.3.1"]),
        ("2.3.1 .. latest", ["2.3.1", "2.9.1", "2.10.0"]),
        ("2.9..2.10", ["2.9.1", "2.10.0"]),
        ("2.1..2.1", ["2.1.0", "2.1.2"]),
    ],
)
def test_a_range(words, found):
    assert versions.between("torch", words, RELEASES) == found


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("2.10..2.9", "reversed; write 2.9..2.10"),
        ("2.2..2.9", "the nearest are 2.1.0, 2.1.2, 2.3.0, 2.3.1"),
        ("2.1-2.3", "no range"),
        ("two..2.3", "no version"),
        ("2.9..2.9.1", "needs two"),
    ],
)
def test_a_bad_range(words, message):
    with pytest.raises(UserError, match=message):
        versions.between("torch", words, RELEASES)
