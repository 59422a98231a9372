"""Test ids, markers, outcomes, signatures and the results file."""

import json
from xml.etree import ElementTree

import pytest
from surface_support import key_paths, missing

MODES = [
    *("cpu-native", "cpu-onednn", "cuda-native", "cuda-cudnn-default", "cuda-cudnn-benchmark"),
    *("cuda-cudnn-deterministic", "cuda-cudnn-no-tf32"),
]
LIST_MARKERS = """\
import json

def pytest_collection_finish(session):
    found = {item.nodeid: [mark.name for mark in item.iter_markers()] for item in session.items}
    with open("collected.json", "w") as file:
        json.dump(found, file)
"""
OUTCOMES = {
    "planted[none]": ("pass", None),
    "planted[tolerated]": ("pass", None),
    "planted[unchecked]": ("pass", None),
    "surroundings[reported]": ("pass", None),
    "planted[off]": ("wrong", "y off by 1e-1"),
    "planted[garbage]": ("wrong", "y off by 1e2 or more"),
    "planted[nan]": ("wrong", "y has NaN"),
    "planted[inf]": ("wrong", "y has the wrong Inf"),
    "planted[shape]": ("wrong", "y has the wrong shape"),
    "planted[assertion]": ("wrong", "AssertionError: row N was lost"),
    "lost_nan[reported]": ("wrong", "y lacks NaN"),
    "whole_numbers[reported]": ("wrong", "y differs"),
    "outputs[two]": ("wrong", "y has NaN; grad_x has NaN"),
    "outputs[seven]": ("wrong", "; ".join(f"{name} has NaN" for name in "abcdef") + " and more"),
    "planted[noisy_error]": ("error", "ValueError: size N at ADDRESS"),
    "planted[cudnn_error]": ("error", "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"),
    "planted[segfault]": ("crash", "SIGSEGV"),
    "planted[exit]": ("crash", "exit status 0"),
    "planted[hang]": ("timeout", "no end in time"),
    "planted[memory]": ("oom", "out of memory"),
    "costly[time]": ("slow", "step time far above control"),
    "costly[first]": ("slow", "first-step time far above control"),
    "costly[memory]": ("slow", "peak memory far above control"),
    "planted[cuda_only]": ("skip", None),
    "planted[future_torch]": ("skip", None),
    "planted[absent_module]": ("skip", None),
    "skipped[reported]": ("skip", None),
    "broken_set_up[reported]": ("inconclusive", None),
}


def cells(records):
    return {f"{r['case']}[{r['variant']}]": r for r in records if r["kind"] == "cell"}


def junit_results(text):
    """Each test's name, with `failure`, `error`, `pytest.skip`, `pytest.xfail` or `passed`."""
    found = {}
    for test in ElementTree.fromstring(text).iter("testcase"):
        marks = [each.get("type", each.tag) for each in test if "system" not in each.tag]
        found[test.get("name")] = marks[0] if marks else "passed"
    return found


def test_the_bundled_ids_and_their_markers(shell):
    """A listed id stands for all modes. Markers are listed for one mode of each device."""
    (shell.folder / "list_markers.py").write_text(LIST_MARKERS)
    modes = " ".join(f"--repro-mode={mode}" for mode in MODES)
    shell.run(
        'pytest "$CHECKOUT/cases" --collect-only -q -p list_markers -p no:cacheprovider '
        f"--repro-all {modes}"
    )
    collected = json.loads(shell.read("collected.json"))
    ids, markers = [], []
    for stem in {each.removesuffix("-cpu-native]") for each in collected if "-cpu-native]" in each}:
        if all(f"{stem}-{mode}]" in collected for mode in MODES):
            ids.append(f"{stem}-MODE]")
        for mode in MODES:
            device, found = mode.partition("-")[0], set(collected.get(f"{stem}-{mode}]", ()))
            assert found & {"cpu", "cuda", "cudnn"} == {device, "cudnn"} & set(mode.split("-"))
            if mode.endswith("-native"):
                name = stem.partition("::")[2]
                markers += [f"{name}-{mode}] {each}" for each in found - {device}]
    assert missing("test_ids", ids) == []
    assert missing("markers", markers) == []


def test_outcomes_signatures_and_the_results_file(shell):
    """One test, so that the run is made once however the tests are spread over workers."""
    shell.run(
        "TORCHREPRO_RUN_ID=chosen TORCHREPRO_DATA=samples pytest case_outcomes.py -k 'not control' "
        "--repro-mode=cpu-native --repro-no-timing --repro-seed=5 --repro-results=runs "
        "--junitxml=junit.xml",
        status=1,
    )
    records = shell.records("runs/chosen.jsonl")
    header, found = records[0], cells(records)
    assert {name: (r["outcome"], r["signature"]) for name, r in found.items()} == OUTCOMES

    assert (header["kind"], header["format"], records[-1]["kind"]) == ("run", 1, "end")
    assert (header["id"], header["seed"], header["environment"]) == ("chosen", 5, None)
    keys = [path for each in records for path in key_paths(each, each["kind"])]
    assert missing("results_keys", keys) == []

    assert found["planted[none]"]["checked"] is True
    assert found["planted[unchecked]"]["checked"] is False
    assert [name for name, r in found.items() if r["matches_report"]] == ["planted[cudnn_error]"]
    (error,) = found["planted[nan]"]["errors"]
    assert (error["name"], error["fault"]) == ("y", "has NaN")
    cell = found["surroundings[reported]"]
    assert (cell["threads"], cell["precision"], cell["backend"]) == (1, "float32", ["native"])
    assert {"cpu-native on cpu, data samples", "variables of first"} <= set(cell["notes"])

    reported = junit_results(shell.read("junit.xml"))
    other = {"pass": "passed", "skip": "pytest.skip", "inconclusive": "error"}
    assert reported == {
        name.replace("]", "-cpu-native]"): other.get(outcome, "failure")
        for name, (outcome, _) in OUTCOMES.items()
    }


def test_expectations_and_the_default_modes(shell):
    shell.run(
        "torchrepro run case_small.py --no-timing --expectations every-key.toml --env current "
        "--junitxml junit.xml"
    )
    header, *records, _ = shell.records()
    assert header["environment"] == "current"
    assert {(r["variant"], r["mode"]): r["expected"] for r in records if r["expected"]} == {
        ("reported", "cpu-native"): "known",
        ("reported", "cpu-onednn"): "known",
        ("short", "cpu-native"): "fixed",
    }
    reported = junit_results(shell.read("junit.xml"))
    assert [reported.get(f"long_input[reported-{mode}]") for mode in MODES] == [
        *("pytest.xfail", "pytest.xfail", "pytest.skip", "pytest.skip", "pytest.skip", None, None)
    ]


def test_a_known_failure_with_another_signature_is_red(shell):
    (shell.folder / "expectations.toml").write_text(
        '[[known]]\ncase = "long_input"\nsignature = "SIGSEGV"\n'
    )
    shell.run(
        "TORCHREPRO_LOCKS=locks torchrepro run 'case_small.py::long_input[reported-cpu-native]'",
        status=1,
    )
    assert cells(shell.records())["long_input[reported]"]["expected"] == "changed"
    assert (shell.folder / "locks").is_dir()


@pytest.mark.long
def test_a_plain_script_is_judged_by_its_exit(shell):
    (shell.folder / "bug.py").write_text("assert False, 'planted'\n")
    shell.run("pytest bug.py --repro-script=bug.py --repro-mode=cpu-native", status=1)
    cell = cells(shell.records())["bug[reported]"]
    assert (cell["outcome"], cell["signature"]) == ("wrong", "AssertionError: planted")
