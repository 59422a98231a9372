import dataclasses

import pytest

from support import SAMPLES, STACK, cell, run
from torchrepro.model.cells.records import Expected
from torchrepro.model.errors import UserError
from torchrepro.model.known import acceptance
from torchrepro.model.known.expectations import parse, weigh
from torchrepro.services import catalog

FAILURE = cell(mode="cuda-cudnn-default", outcome="error", signature="Error: NOT_SUPPORTED")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, Expected.KNOWN),
        ({"modes": ["cuda"], "variant": "reported", "cudnn": ">=9", "gpu": "h200"}, Expected.KNOWN),
        ({"torch": "2.11", "cpu": "AVX2"}, Expected.KNOWN),
        ({"torch": "==2.11.0", "outcome": "error", "signature": "NOT_SUPPORTED"}, Expected.KNOWN),
        ({"signature": "INTERNAL_ERROR"}, Expected.CHANGED),
        ({"outcome": "crash"}, Expected.CHANGED),
        ({"case": "onv"}, None),
        ({"variant": ["short"]}, None),
        ({"modes": ["cuda-native", "cpu"]}, None),
        ({"torch": "2.1"}, None),
        ({"cudnn": "<9.19"}, None),
        ({"gpu": "H20"}, None),
        ({"cpu": "AVX512"}, None),
    ],
)
def test_matching(keys, expected):
    assert (
        weigh(FAILURE, STACK, parse({"known": [{"case": "conv", **keys}]}, "f")).expected
        is expected
    )


def test_a_nightly_counts_as_its_release_and_a_skip_fixes_nothing():
    known = parse({"known": [{"case": "conv", "torch": ">=2.12"}]}, "f")
    nightly = dataclasses.replace(STACK, torch="2.12.0.dev20260101+cu130")
    assert weigh(cell(), nightly, known).expected is Expected.FIXED
    assert weigh(cell(outcome="skip"), nightly, known).expected is None
    assert weigh(cell(outcome="inconclusive"), nightly, known).expected is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[[knwon]]\ncase = "a"', "did you mean 'known'"),
        ('[known]\ncase = "a"', "double brackets"),
        ('[[known]]\nmode = "cpu"\ncase = "a"', "did you mean 'modes'"),
        ('[[known]]\ntorch = "2"', "'case' is missing"),
        ('[[known]]\ncase = "a"\ntorch = 2.10', "torch: expected text"),
        ('[[known]]\ncase = "a"\ncudnn = "=>9"', "is no range"),
        ('[[known]]\ncase = "a"\nmodes = ["cpu-nativ"]', "did you mean 'cpu-native'"),
        ('[[known]]\ncase = "a"\noutcome = "inconclusive"', "is no failure"),
        ('[[known]]\ncase = "a"\nsignature = ""', "signature is empty"),
        ('[[known]]\ncase = "a"\nexact = true', "exact needs a signature"),
        ("[[known]]\ncase = a", "line 2"),
        pytest.param("a = " + "[" * 100_000, "nested", id="deep"),
        pytest.param("#" * (5 << 20), "larger than", id="large"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, message):
    (tmp_path / "mine.toml").write_text(content)
    with pytest.raises(UserError, match=f"mine.toml: .*{message}"):
        catalog.read_expectations(tmp_path / "mine.toml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_format_1_sample_opens_however_it_was_saved(tmp_path, encoding):
    sample = SAMPLES / "expectations-1.toml"
    (tmp_path / "saved.toml").write_text(sample.read_text(), encoding, newline="\r\n")
    (entry,) = catalog.read_expectations(sample)
    assert catalog.read_expectations(tmp_path / "saved.toml") == (entry,)
    assert (entry.case, entry.signature) == ("batchnorm_long_view", "off by 1e-3")


def test_accepted_failures_are_known_on_that_stack_alone(tmp_path):
    odd = dataclasses.replace(FAILURE, case="odd", signature='a "quote" \\ \x7f \U0001f600')
    failures = run(FAILURE, dataclasses.replace(FAILURE, mode="cuda-native"), odd, cell("fine"))
    catalog.accept(failures, tmp_path / "e.toml")
    known = catalog.read_expectations(tmp_path / "e.toml")
    assert [each.modes for each in known] == [
        ("cuda-cudnn-default", "cuda-native"),
        (FAILURE.mode,),
    ]
    assert acceptance.accepted(failures, known) == []
    assert weigh(FAILURE, dataclasses.replace(STACK, cudnn="9.20.0"), known).expected is None
