"""A reader's three questions, in a real Chromium, on the site of the published results."""

import csv
import itertools
import json

import pytest

from support import ROOT
from torchrepro.features.dashboard import site
from torchrepro.features.dashboard.history import stack_runs
from torchrepro.model.advisories import symptoms
from torchrepro.model.summaries import comparison_report
from torchrepro.model.summaries.comparison import compare
from torchrepro.services import advisory_files, files
from torchrepro.services.history import archive
from torchrepro.shared.codec import decode

PUBLISHED = ROOT / "results/published"
INDEX = """({
    ...SEARCH.index,
    entries: entries.map((each) => ({ ...each, weights: Object.fromEntries(each.weights) })),
})"""
ERROR = "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("published") / "site"
    site.build([PUBLISHED], out)
    return out


@pytest.fixture
def page(browser, folder):
    """The front page on a phone, in dark mode."""
    tab = browser.new_page(viewport={"width": 375, "height": 700}, color_scheme="dark")
    problems = []
    tab.on("pageerror", problems.append)
    tab.goto((folder / "index.html").as_uri())
    yield tab
    assert tab.evaluate("document.documentElement.scrollWidth") <= 375
    tab.close()
    assert problems == []


def tab_to(page, selector):
    for _ in range(30):
        page.keyboard.press("Tab")
        if page.evaluate("each => document.activeElement.matches(each)", selector):
            return
    pytest.fail(f"30 presses of Tab do not reach {selector}")


def choose(page, release):
    tab_to(page, "select[name=on]")
    page.keyboard.type(f"torch {release}")


def test_which_release(page):
    choose(page, "2.4.1")
    assert "2-4-1" in page.url and "adds" in page.inner_text("#answer")
    tab_to(page, ".move > summary")
    page.keyboard.press("Enter")
    brings = page.locator(".move[open] [data-effect=brings] li")
    brings.first.wait_for()
    silent = ["silent" in each for each in brings.all_inner_texts()]
    assert silent[0] and silent == sorted(silent, reverse=True)
    answer = page.inner_text("#answer")
    page.goto(page.url)
    assert page.inner_text("#answer") == answer


def test_a_readers_own_check_narrows_the_answer(page, tmp_path):
    choose(page, "2.4.1")
    path = tmp_path / "check.json"
    path.write_text(json.dumps({"findings": [], "reached": ["sdpa_expanded_query"]}), "utf-16")
    page.set_input_files("#check-file", path)
    page.wait_for_url("**only=sdpa_expanded_query*")
    assert "brings 1 fault (1 silent)" in page.inner_text("#answer")
    path.write_text("loss 0.5")
    page.set_input_files("#check-file", path)
    page.get_by_text("check.json was not loaded: it is not JSON").wait_for()


def test_is_my_error_known(page):
    page.keyboard.press("/")
    page.keyboard.insert_text(ERROR)
    assert "found in" in page.inner_text("#matches")
    tab_to(page, "#matches a.name")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    said = page.inner_text("main").lower()
    assert all(each in said for each in ("trigger", "symptom", "found in", "fixed in", "report"))


def test_what_changed_last_night(page):
    tab_to(page, "a[href='#last-night']")
    page.keyboard.press("Enter")
    assert page.locator("#last-night h2").bounding_box()["y"] < 700
    assert "ran. The newest result" in page.inner_text("#last-night")


def test_no_stack_is_called_safe_and_the_changes_between_releases_download(page, folder):
    stacks = page.inner_text("#stacks")
    assert "safe" not in stacks.lower() and "known faults (" in stacks
    with (folder / "data/changes.csv").open() as file:
        assert "releases" in {row["between"] for row in csv.DictReader(file)}


def test_the_page_searches_as_doctor_does(page):
    examples = files.read_toml(ROOT / "tests/symptom_examples.toml")
    index = decode(symptoms.SearchIndex, page.evaluate(INDEX))
    for query in [*(each["query"] for each in examples["example"]), *examples["quiet"]]:
        assert page.evaluate("search", query) == symptoms.search(index, query), query


@pytest.mark.parametrize("stride", [499, pytest.param(1, marks=pytest.mark.long)])
def test_the_site_and_compare_agree_on_pairs_of_stacks(page, folder, stride):
    page.goto((folder / "compare.html").as_uri())
    slugs = page.evaluate("DATA.stacks.map((each) => each.slug)")
    pairs = list(itertools.permutations(slugs, 2))[::stride]
    runs = {
        slug: archive.as_published(stack_runs.find(slug, PUBLISHED))
        for slug in set(itertools.chain(*pairs))
    }
    for old, new in pairs:
        shown = page.evaluate(
            "([a, b]) => compare(stackCalled(a), stackCalled(b)).move", [old, new]
        )
        found = compare(runs[old], runs[new], advisories=advisory_files.bundled())
        assert shown["status"] == found.move.status.name.lower(), (old, new)
        assert shown["conclusion"] in comparison_report.for_terminal(found), (old, new)
