"""Whatever a file holds, its reader gives a result that can be used, or one clear error."""

import contextlib
import dataclasses
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support import SAMPLES, STACK, cell, run
from torchrepro.model import environments, versions
from torchrepro.model.cells import signatures
from torchrepro.model.cells.records import Cell
from torchrepro.model.cells.redaction import Redactor
from torchrepro.model.errors import UserError
from torchrepro.model.known import acceptance, expectations
from torchrepro.model.summaries import comparison_report, summary
from torchrepro.model.summaries.comparison import compare
from torchrepro.services import advisory_files, catalog, files
from torchrepro.services.environments import lookup
from torchrepro.services.history import store
from torchrepro.shared.messages.progress import Timing

WORDS = st.sampled_from(["2.5", ">=9", "latest", "cpu", "wrong", "pass", "conda", "1!2.0rc1+x", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12) | WORDS,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.sampled_from(["torch", "cudnn", "x"]), inner, max_size=2)
    ),
    max_leaves=6,
)


def tables(kind):
    names = st.sampled_from([field.name for field in dataclasses.fields(kind)])
    return st.dictionaries(names, VALUES, max_size=3)


@pytest.fixture(params=[100, pytest.param(5000, marks=pytest.mark.long)])
def fuzz(request):
    def run_with(*strategies):
        seeded = settings(
            max_examples=request.param,
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        return lambda check: seeded(given(*strategies)(check))()

    return run_with


@pytest.mark.parametrize(
    ("sample", "read"),
    [
        ("run-1.jsonl", store.read_run),
        ("expectations-1.toml", catalog.read_expectations),
        ("expectations-1-ranges.toml", catalog.read_expectations),
        ("advisories-1.json", advisory_files.read),
        ("ladder-1.toml", lookup.read),
    ],
)
def test_damaged_bytes(fuzz, tmp_path, sample, read):
    data, path = (SAMPLES / sample).read_bytes(), tmp_path / sample

    @fuzz(st.integers(0, len(data)), st.integers(0, 40), st.binary(max_size=8))
    def check(start, length, junk):
        path.write_bytes(data[:start] + junk + data[start + length :])
        try:
            read(path)
        except UserError as error:
            assert sample in str(error)


def test_a_run_that_opens_can_be_shown_and_compared(fuzz, tmp_path):
    lines = (SAMPLES / "run-1.jsonl").read_text().splitlines()
    whole = store.read_run(SAMPLES / "run-1.jsonl")
    record = next(each for each in map(json.loads, lines) if each.get("outcome") == "pass")

    @fuzz(tables(Cell), tables(Timing))
    def check(changes, timing):
        changed = {**record, "timing": {**record["timing"], **timing}, **changes}
        (tmp_path / "r.jsonl").write_text(f"{lines[0]}\n{json.dumps(changed)}\n")
        with contextlib.suppress(UserError):
            opened = store.read_run(tmp_path / "r.jsonl")
            summary.matrix(opened.cells)
            assert comparison_report.for_terminal(compare(whole, opened)).encode()


def test_expectations_that_open_can_be_applied(fuzz):
    @fuzz(tables(expectations.Expectation))
    def check(entry):
        with contextlib.suppress(UserError):
            known = expectations.parse({"known": [{"case": "conv", **entry}]}, "f")
            assert expectations.weigh(cell(outcome="wrong"), STACK, known).outcome.failed


def test_environments_that_open_give_their_rungs(fuzz):
    @fuzz(tables(environments.Environment))
    def check(document):
        with contextlib.suppress(UserError):
            assert len(environments.parse(document, "name", "f").rungs()) != 1


def test_a_range_that_is_accepted_is_ordered(fuzz):
    releases = ["1.13.1", "2.0.0", "2.5.0", "2.5.1+cu124", "2.10.0"]
    end = WORDS | st.text("0125.v+ ", max_size=6)

    @fuzz(end, end)
    def check(first, last):
        with contextlib.suppress(UserError):
            found = versions.between("torch", f"{first}..{last}", releases)
            assert found == sorted(found, key=releases.index)


def test_any_failure_can_be_accepted(fuzz, tmp_path):
    @fuzz(st.text(max_size=60) | st.text("ab 1.;/'\"\\\n:", max_size=30))
    def check(words):
        signature = signatures.of_message(Redactor().text(f"Error: {words}"))
        failure = cell(outcome="error", signature=signature)
        written = acceptance.as_toml(acceptance.accepted(run(failure), ()))
        known = expectations.parse(files.parse_toml(written, tmp_path), "f")
        assert not expectations.weigh(failure, STACK, known).is_new_failure


@pytest.mark.parametrize(
    ("line", "cause"),
    [('case =\u00a0"conv"', "no-break space"), ("case = \u201cconv\u201d", "quotation mark")],
)
def test_a_character_pasted_from_a_page_is_named(tmp_path, line, cause):
    with pytest.raises(UserError, match=f"line 2.*{cause}"):
        files.parse_toml(f"[[known]]\n{line}\n", tmp_path)


def test_hardware_is_named_with_any_kind_of_space():
    (known,) = expectations.parse({"known": [{"case": "conv", "gpu": "nvidia\u00a0H200"}]}, "f")
    assert known.applies(cell(), STACK)
    assert not known.applies(cell(), dataclasses.replace(STACK, gpu="NVIDIA H2000"))


def test_source_is_decoded_by_its_own_declaration(tmp_path):
    path, line = tmp_path / "case_mine.py", "name = 'Zo\u00eb'\n"
    path.write_text(f"# coding: latin-1\n{line}", "latin-1", newline="\r\n")
    assert files.read_source(path).endswith(line)
    path.write_text(line, "latin-1")
    with pytest.raises(UserError, match=r"case_mine\.py: cannot be read as Python"):
        files.read_source(path)
