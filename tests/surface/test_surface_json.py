"""What the verbs print with `--json`, and the nightly's report."""

import json
import sys
import zipfile
from importlib.metadata import distribution

import pytest
from surface_support import key_paths, missing


def test_list_gives_back_every_option_of_case(shell):
    listed = shell.json("torchrepro list case_options.py --json")
    assert missing("list_keys", key_paths(listed)) == []
    settings = []
    for case in listed:
        for key in case.keys() - {"path", "file", "source_hash", "line", "variants"}:
            settings.append(f"{case['name']} {key} = {json.dumps(case[key])}")
        for variant in case["variants"]:
            label = f"{case['name']}[{variant['name']}]"
            settings += [f"{label} {key} = {json.dumps(each)}" for key, each in variant.items()]
    assert missing("case_options", settings) == []


def test_doctor(shell):
    report = shell.json("torchrepro doctor --json --require-cuda", status=125)
    assert report["problems"]
    assert missing("doctor_keys", key_paths(report)) == []


def test_doctor_explain(shell):
    cases = shell.json("torchrepro doctor --json --explain CUDNN_STATUS_NOT_SUPPORTED")
    (case,) = [each for each in cases if each["name"] == "lstm_long_sequence"]
    assert missing("explain_keys", key_paths([case])) == []


def test_env_list_reads_every_key_of_environments_and_ladders(shell):
    shell.run("cp samples/environment-1.toml environments")
    shell.run("cp samples/ladder-1.toml environments/ladders")
    listed = shell.json("torchrepro env list --json")
    assert missing("env_keys", key_paths(listed)) == []
    assert listed["environments"]["built"] == "every key of a build"


@pytest.mark.long
def test_env_list_shows_a_build(shell):
    """The wheels are empty but for a path to the installed torch."""
    torch = distribution("torch")
    (shell.folder / "wheels").mkdir()
    for name, version in {"torch": torch.version.partition("+")[0], "numpy": "2.0"}.items():
        info, path = f"{name}-{version}.dist-info", f"wheels/{name}-{version}-py3-none-any.whl"
        with zipfile.ZipFile(shell.folder / path, "w") as wheel:
            metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            wheel.writestr(f"{info}/METADATA", metadata)
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
            wheel.writestr(f"{name}.pth", str(torch.locate_file("")))
    (shell.folder / "mine.toml").write_text('torch = "latest"\nwheelhouse = "wheels"\n')
    shell.run("TORCHREPRO_CACHE=cache torchrepro env build mine.toml")
    (build,) = shell.json("TORCHREPRO_CACHE=cache torchrepro env list --json")["builds"]
    assert missing("build_keys", key_paths(build)) == []


def test_compare(shell):
    header, *rest = shell.records("samples/run-1.jsonl")
    timed = next(each for each in rest if each.get("timing"))
    passing = {**timed, "outcome": "pass", "signature": None, "message": None, "errors": []}

    def costing(factor):
        timing = timed["timing"]
        samples = [each * factor for each in timing["samples_s"]]
        scaled = {key: timing[key] * factor for key in ("median_s", "first_s", "peak_bytes")}
        return {**passing, "timing": {**timing, **scaled, "samples_s": samples}}

    pairs = {
        "breaks": (passing, timed),
        "mends": (timed, passing),
        "changes": (timed, {**timed, "outcome": "crash", "signature": "SIGSEGV", "errors": []}),
        "stays": (timed, timed),
        "goes": (passing, None),
        "comes": (None, passing),
        "moves": (passing, {**passing, "backend": ["onednn"]}),
        "slows": (passing, costing(1000)),
        "quickens": (costing(1000), passing),
    }
    for side, name in enumerate(["old", "new"]):
        stack = {**header["stack"], "torch": f"2.{side}.0"}
        lines = [{**header, "id": name, "stack": stack}]
        lines += [{**pair[side], "variant": key} for key, pair in pairs.items() if pair[side]]
        (shell.folder / f"{name}.jsonl").write_text(
            "".join(json.dumps(each) + "\n" for each in [*lines, rest[-1]])
        )
    found = shell.json("torchrepro compare old.jsonl new.jsonl --json", status=1)
    assert missing("compare_keys", key_paths(found)) == []
    assert found["stack"] == {"torch": {"old": "2.0.0", "new": "2.1.0"}}
    groups = {key: each for key, each in found.items() if isinstance(each, list)}
    del groups["remarks"]
    sorted_into = [f"{key}: {each['variant']}" for key in groups for each in groups[key]]
    assert missing("compare_groups", sorted_into) == []


def test_shrink(shell):
    found = shell.json("torchrepro shrink case_small.py::long_input --mode cpu-native --json")
    assert missing("shrink_keys", key_paths(found)) == []
    assert (found["arguments"], found["signature"]) == ({"length": 4}, "y has NaN")
    assert found["export"].startswith("torchrepro export ")


def test_bisect_with_no_answer(shell):
    found = shell.json(
        'torchrepro bisect case_small.py::upgrade --env current --python "$PYTHON" '
        "--mode cuda-native --json",
        status=125,
    )
    assert (found["before"], found["after"], found["flips"]) == (None, None, [])
    assert {"case", "variant", "mode", "source", "tried", "untried", "flaky", "why_not"} <= {*found}


@pytest.mark.long
def test_bisect(shell):
    newer = shell.folder / "newer"
    newer.write_text(f'#!/bin/sh\nUPGRADED=1 exec "{sys.executable}" "$@"\n')
    newer.chmod(0o755)
    found = shell.json(
        "torchrepro bisect case_small.py::upgrade --env current --python ./newer "
        "--mode cpu-native --json"
    )
    assert missing("bisect_keys", key_paths(found)) == []
    assert (found["kind"], found["confirmed"]) == ("break", True)
    assert (found["before"]["outcome"], found["after"]["outcome"]) == ("pass", "error")


def test_nightly(shell):
    shell.run(
        "torchrepro nightly case_small.py -k long_input --mode cpu-native --env current "
        "--no-timing --reruns 1 --bisects 0",
        status=1,
    )
    run = shell.records()[0]["id"]
    report = json.loads(shell.read(f"results/{run}.nightly.json"))
    assert missing("nightly_keys", key_paths(report)) == []
    assert (report["format"], report["status"], report["run"]) == (1, "done", run)
    (finding,) = report["findings"]
    assert (finding["signature"], finding["reruns"], finding["passes"]) == ("y has NaN", 1, 0)
    assert (shell.folder / "site/cases/long_input.html").is_file()
