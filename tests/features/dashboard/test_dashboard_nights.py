"""What the site says of nights on which the hardware, the versions or the cases changed."""

import html
import re

import pytest

from dashboard_support import CPU, Results, both, failing
from support import STACK, cell
from torchrepro.features.dashboard.publishing.pages import SiteOptions
from torchrepro.model.changes.nights import ChangedCell, Fuzzing, JobStatus, NightlyFinding
from torchrepro.shared.messages.outcomes import Outcome


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path)


def changes(results):
    results.build()
    return [each for each in results.data("changes") if each["mode"] == "cpu-native"]


def text_of(results, name):
    return " ".join(re.sub("<[^>]+>", " ", html.unescape(results.files()[name].decode())).split())


def test_a_night_that_loses_its_gpu_is_incomplete(results):
    results.run(both(), [cell(mode="cuda-native")], stack=STACK, report={})
    results.run(both(), stack=CPU, report={})
    results.build()
    assert [each["state"] for each in results.data("stacks")] == ["incomplete"] * 2


def test_a_known_failure_that_fails_in_another_way_is_a_change(results):
    results.run(failing(known=True))
    results.run(failing(signature="RuntimeError: bang", known=True))
    assert [each["change"] for each in changes(results)] == ["fails differently"]


def test_an_upgrade_that_starts_a_new_row_is_held_against_the_row_before(results):
    results.run(both(), env=None, torch="2.9.0")
    results.run(failing(), env=None, torch="2.10.0")
    (change,) = changes(results)
    assert change["change"] == "broke" and "2.9.0" in change["against"]


def test_an_edit_on_the_night_of_an_upgrade_is_named(results):
    results.run(both(source_hash="a"), torch="2.9.0")
    results.run(failing(source_hash="b"), torch="2.10.0")
    assert [each["edited"] for each in changes(results)] == [True]
    assert "case edited" in text_of(results, "index.html")


def test_a_cell_that_was_skipped_and_is_now_wrong_is_a_new_failure(results):
    results.run(both("other"), both(outcome="skip", message="needs torch 2.10"))
    results.run(both("other"), both(outcome="wrong", signature="y has NaN"))
    assert [each["counted_as"] for each in changes(results)] == ["newly failing"]


def test_the_feed_and_the_page_have_the_same_count_and_the_same_bisect(results):
    results.run(both(), torch="2.9.0", report={})
    found = ChangedCell(
        "conv", "reported", "cpu-native", "RuntimeError: boom", 3, 0, "first in 2.9.1"
    )
    results.run(failing(), torch="2.10.0", report={"findings": (found,)})
    results.build()
    for name in ("index.html", "feed.xml"):
        assert "2 newly failing" in text_of(results, name), name
        assert "first in 2.9.1" in text_of(results, name), name


def test_a_badge_follows_the_hardware_that_is_still_in_use(results):
    results.run(failing(), cpu="Retired")
    for _ in range(9):
        results.run(both())
    results.build()
    assert "as expected" in text_of(results, "badges/main.svg")


@pytest.mark.parametrize("url", [None, "https://example.org/torch/"])
def test_a_badges_snippet_has_a_whole_address_or_asks_for_one(results, url):
    results.run(both())
    results.build(options=SiteOptions(url=url))
    (name,) = [each for each in results.files() if each.startswith("stacks/")]
    said = text_of(results, name)
    assert f"({url}badges/main.svg)" in said if url else "--url" in said


def test_a_failing_cells_command_is_strict_and_names_its_stack(results):
    results.run(failing(known=True))
    results.build()
    row = results.data("cells")[0]
    assert row["command"].endswith("--env=main --strict")
    assert "2.11.0" in row["needs"] and "AVX2" in row["needs"]


def test_each_release_has_its_own_symptom(results):
    results.run(both(outcome="wrong", signature="y has NaN"), env="old", torch="2.9.0")
    results.run(both(outcome="crash", signature="SIGSEGV"), env="new", torch="2.10.0")
    results.build()
    said = text_of(results, "cases/conv.html")
    assert "y has NaN wrong values, with no error CPU: 2.9.0 crash: SIGSEGV CPU: 2.10.0" in said
    for name in ("cases/conv.html", "faults.html"):
        marks = re.findall(
            r'<td class="present (\w+)" title="(.+?):', results.files()[name].decode()
        )
        assert marks == [("silent", "2.9.0"), ("loud", "2.10.0")]


def fuzzed(*advisories):
    found = (
        NightlyFinding(
            "norm", f"trigger {at}", Outcome.WRONG, "is off", "cpu-native", "a", "", name
        )
        for at, name in enumerate(advisories)
    )
    return {"fuzz": Fuzzing(0, 1.0, findings=tuple(found))}


def test_findings_of_one_cause_are_all_listed_and_none_as_a_fault_that_was_fixed(results):
    for _ in range(2):
        names = ("batch_norm_strided_weight", None, "norm_long_float32")
        results.run(both(), torch="2.16.0", report=fuzzed(*names))
    results.build()
    rows = results.data("fuzz")
    assert {row["trigger"]: row["advisory"] for row in rows} == {
        "trigger 0": "batch_norm_strided_weight",
        "trigger 1": None,
        "trigger 2": None,
    }
    assert len({row["case"] for row in rows}) == 3
    assert all(row["first_found"] < row["last_found"] for row in rows)


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("trouble", ["unbuilt", "never built", "broke"])
def test_a_good_rerun_leads_the_night(tmp_path, trouble, by_hand):
    results = Results(tmp_path, hours_apart=1)
    if trouble != "never built":
        results.run(both(), report={})
    if trouble == "broke":
        results.run(failing(), report={})
    else:
        results.job(JobStatus.UNBUILT, message="no wheel")
    results.run(both(), report=None if by_hand else {})
    assert len(results.build().stacks) == 1
    night = text_of(results, "index.html").split("What changed last night?")[-1].split(" of 1 ")[0]
    assert "did not build" not in night.lower() and "newly failing" not in night


def test_an_environments_badge_and_its_link_show_the_same_card(results):
    results.run(failing(), cpu="One")
    results.run(both(), cpu="Two")
    results.build(options=SiteOptions(url="https://example.org/"))
    assert "main on One (AVX2): failing" in text_of(results, "badges/main.svg")
    assert re.search("Failing.*One.*As expected.*Two", text_of(results, "environments/main.html"))
    (healthy,) = [each for each in results.files() if each.startswith("stacks/main-two")]
    said = text_of(results, healthy)
    assert "main.svg)](https://example.org/environments/main.html)" in said
    assert "On One (AVX2): \u2715 Failing" in said


def test_the_same_results_give_the_same_bytes(results, project):
    cases = [each for number in range(12) for each in both(f"case{number}")]
    results.run(cases, failing("bad"), env="old", torch="2.9.0")
    results.run(cases[::3], env="new", torch="2.10.0")
    builds = []
    for seed in (1, 2):
        project.cli("dashboard", env={"PYTHONHASHSEED": seed})
        builds.append(results.files())
    assert builds[0] and builds[0] == builds[1]
