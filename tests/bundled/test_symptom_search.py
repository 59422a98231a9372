import functools
import re
from pathlib import Path

import pytest

from search_support import EXAMPLES, check_example, check_reports
from torchrepro.model.advisories import symptoms
from torchrepro.model.advisories.symptoms import Description
from torchrepro.services import advisory_files
from torchrepro.shared.messages.outcomes import Outcome


@pytest.fixture(scope="module")
def index(bundled_cases):
    known = advisory_files.bundled().by_case
    return symptoms.index(
        symptoms.describe(c, known.get(n), Path(c.path).read_text())
        for n, c in bundled_cases.items()
    )


@pytest.mark.parametrize("example", EXAMPLES["example"], ids=lambda each: each["query"][-40:])
def test_a_search_finds_its_cases(index, example):
    check_example(functools.partial(symptoms.search, index), example)


def test_the_titles_of_reports_find_their_cases(index):
    check_reports(functools.partial(symptoms.search, index))


@pytest.mark.parametrize("query", EXAMPLES["quiet"])
def test_unrelated_text_finds_nothing(index, query):
    assert symptoms.search(index, query) == []


def test_each_published_error_finds_its_case_with_other_sizes_and_a_prefix(index, published):
    known = advisory_files.bundled().by_case
    lines = {
        (cell.case, cell.message.split("\n")[0])
        for run in published
        for cell in run.cells
        if cell.outcome is Outcome.ERROR
        and cell.case in known
        and any(cell.signature == each.failure.signature for each in known[cell.case].failures)
        and cell.signature != "AssertionError:"
    }
    assert len(lines) > 37
    for case, line in lines:
        resized = re.sub(r"\b\d+\b", lambda found: str(int(found[0]) * 3 + 11), line)
        pasted = f"2031-01-02 10:00:01 [rank1]: /srv/jobs/train.py:88: {resized}\r\n"
        assert case in symptoms.search(index, pasted), line


def test_each_reported_symptom_finds_its_case(index, bundled_cases):
    for name, case in bundled_cases.items():
        for phrase in case.symptom:
            assert name in symptoms.search(index, phrase), phrase


def test_the_end_of_a_long_log_is_read(index):
    log = "step 1 of 9 went well\n" * 100_000 + "RuntimeError: rnn: hx is not contiguous"
    assert symptoms.search(index, log) == ["rnn_transposed_state"]


def test_among_equals_a_case_that_was_seen_to_fail_comes_first():
    reported = Description("first", symptom=("SIGSEGV",))
    seen = Description("second", symptom=("SIGSEGV",), failures=("crash: SIGSEGV",))
    assert symptoms.search(symptoms.index([reported, seen]), "segfault") == ["second", "first"]
