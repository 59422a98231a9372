"""Each published stack as an unseen one: weighed by the advisories of all the others.

`pytest tests/bundled/test_leave_one_out.py -s` prints the cells that go red, and why.
"""

from collections import Counter, defaultdict

import pytest
from consistency import why_red

from torchrepro.model.advisories import deriving, weighing
from torchrepro.model.advisories.records import release
from torchrepro.model.known.expectations import unweighed


def stack_of(run):
    """A GPU stack is left out by its cuDNN, and a CPU stack on every processor at once."""
    stack = run.header.stack
    return release(stack.torch), release(stack.cudnn if stack.gpu else "0")


def failures(runs, advisories):
    """Each as it was seen, and as these advisories weigh it."""
    for run in runs:
        header = run.header
        for cell in (unweighed(each) for each in run.cells if each.outcome.failed):
            advisory = advisories.by_case.get(cell.case)
            yield run, cell, weighing.weigh(cell, header.stack, advisory)


def a_neighbour_fails_alike(cell, torch, advisory):
    """On the nearest release on either side, every published result is this very failure."""
    results = defaultdict(set)
    for each in advisory.sightings if advisory else ():
        if (each.variant, each.mode) == (cell.variant, cell.mode):
            results[each.versions.torch].add(each.failure)
    below = max((each for each in results if each <= torch), default=None)
    above = min((each for each in results if each >= torch), default=None)
    return {cell.failure} in (results.get(below), results.get(above))


@pytest.mark.long
def test_only_what_no_neighbouring_release_shows_goes_red(bundled_cases, published):
    whole = deriving.derive(published, bundled_cases)
    totals = Counter()
    for stack in sorted(set(map(stack_of, published))):
        own = [each for each in published if stack_of(each) == stack]
        known = [row for row in failures(own, whole) if not row[2].is_new_failure]
        failing = {cell.case: bundled_cases[cell.case] for _, cell, _ in known}
        rest = deriving.derive([each for each in published if stack_of(each) != stack], failing)
        counted = {(run.header.id, cell.id) for run, cell, _ in known}
        red = defaultdict(list)
        for run, cell, weighed in failures(own, rest):
            if (run.header.id, cell.id) in counted and weighed.is_new_failure:
                advisory = rest.by_case.get(cell.case)
                assert not a_neighbour_fails_alike(cell, stack[0], advisory), (stack, cell.label)
                red[why_red(weighed)].append(cell.case)
        count = sum(map(len, red.values()))
        totals.update(failures=len(known), red=count)
        cudnn = f" with cuDNN {stack[1]}" if stack[1].major else ""
        print(f"torch {stack[0]}{cudnn}: {count} of {len(known)} failures go red")
        for why, names in red.items():
            print(f"  {len(names)}, {why}: {', '.join(dict.fromkeys(names))}")
    print(f"in all: {totals['red']} of {totals['failures']}")
    assert totals["red"] < totals["failures"]
