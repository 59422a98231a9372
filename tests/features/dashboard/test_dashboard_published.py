"""A reader's three questions, in a real Chromium, on the site of the published results."""

import csv
import functools
import itertools
import json
import random
import re

import pytest

import search_support as searches
from support import ROOT
from torchrepro.features.dashboard import names, site
from torchrepro.features.dashboard.history import histories, stack_runs
from torchrepro.model.advisories import advice
from torchrepro.model.advisories.effects import HARMS, Effect, MoveTable
from torchrepro.model.advisories.records import ModeFamily
from torchrepro.model.summaries import comparison_report
from torchrepro.model.summaries.comparison import ChangeKind, compare
from torchrepro.services import advisory_files, files, known_calls
from torchrepro.services.history import archive
from torchrepro.shared.codec import decode

PUBLISHED = ROOT / "results/published"
FIXES = Effect.FIXES
ADVISE = """([slug, text]) => {
    const check = text && readCheck(text);
    const { sentence, moves } = advise(check ? stackOf(check)[0] : measuredStack(slug), check);
    const letters = (move) => [...move.effects].map(([name, each]) => `${name} ${each.letter}`);
    const fixes = (check?.findings ?? []).map((each) => fixOf(each, moves));
    return [sentence, fixes, moves.map((move) => [move.status, letters(move)])];
}"""
OWN = {"TORCHREPRO_CACHE": None}  # Environments that are already built are used.
PROGRAMS = files.read_toml(ROOT / "tests/advised_programs.toml")
ERROR = "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("published") / "site"
    site.build([PUBLISHED], out)
    return out


@pytest.fixture(scope="module")
def phone(browser):
    """In dark mode. One tab serves every test, since each new one starts a process."""
    tab, problems = (
        browser.new_page(viewport={"width": 375, "height": 700}, color_scheme="dark"),
        [],
    )
    tab.on("pageerror", problems.append)
    yield tab, problems
    tab.close()


@pytest.fixture
def page(phone, folder):
    tab, problems = phone
    problems.clear()
    tab.goto((folder / "fuzz.html").as_uri())  # The front page then starts with no state.
    tab.goto((folder / "index.html").as_uri())
    yield tab
    assert tab.evaluate("document.documentElement.scrollWidth") <= 375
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


def test_which_release(page, project):
    choose(page, "2.4.1")
    assert "2-4-1" in page.url
    assert (
        page.text_content("#answer .answer")
        == project.cli("advisories", "--torch=2.4").out.split("\n")[0]
    )
    tab_to(page, ".move > summary")
    page.keyboard.press("Enter")
    brings = page.locator(".move[open] [data-effect=brings] li")
    brings.first.wait_for()
    silent = ["silent" in each for each in brings.all_inner_texts()]
    assert silent[0] and silent == sorted(silent, reverse=True)
    answer = page.inner_text("#answer")
    page.goto(page.url)
    assert page.inner_text("#answer") == answer


def load(page, path):
    page.set_input_files("#check-file", path)
    page.wait_for_url("**only=*")
    return page.locator("#answer .answer").text_content()


def test_a_check_sets_the_stack_and_its_findings_come_first(page, tmp_path):
    findings = [
        {"operator": "sdpa", "line": "train.py:3", "advisory": "sdpa_nan_query"},
        {"operator": "<b>mine</b>", "workarounds": ["make x contiguous"]},
    ]
    report = {"stack": {"torch": "2.5.1+cpu"}, "findings": findings, "reached": []}
    (path := tmp_path / "check.json").write_text(json.dumps(report), "utf-16")
    assert load(page, path).startswith("Stay on torch 2.5.1: no newer release was seen to fix")
    page.reload()
    known, other = page.locator("#findings li").all_inner_texts()
    assert "no release fixes all of it; torch 2.6.0 fixes a part" in known and "Way round" in known
    assert "<b>mine</b>" in other and "no known fault explains" in other and "contiguous" in other

    path.write_text("loss 0.5")
    page.set_input_files("#check-file", path)
    page.get_by_text("check.json was not loaded: it is not JSON").wait_for()
    path.write_text(json.dumps({**report, "stack": {"torch": "2.5.7"}}))
    page.set_input_files("#check-file", path)
    page.get_by_text("no run here has torch 2.5.7").wait_for()
    page.reload()
    assert "no run here" in page.inner_text("#answer") and page.locator("#findings li").count() == 2


@pytest.mark.parametrize("choice", ["dtype=float16", "dtype=bfloat16", "code=compiled"])
def test_a_filter_keeps_the_faults_that_were_not_measured_under_it(page, choice):
    choose(page, "2.4.1")
    page.goto(f"{page.url}&family=attention&{choice}")
    assert page.locator(".answer.ok").count() == 0
    if choice.startswith("dtype"):
        page.locator(".move > summary").first.click()
        brought = page.inner_text(".move[open] [data-effect=brings]")
        assert "sdpa_expanded_query" in brought and "sdpa_nan_query" in brought


def test_the_site_and_the_terminal_give_the_same_advice(page):
    table = advisory_files.moves().knowing(known_calls.index())
    assert decode(MoveTable, page.evaluate("ADVICE")) == table
    draw, cases, answers = random.Random(0), sorted({c.case for c in table.columns}), set()
    for stack in table.stacks:
        fixed = sorted({c for m in advice.advise_on(table, stack).moves for c in m.cases(FIXES)})
        for number in range(6):
            found = draw.sample([*fixed, None, "gone"], number % 3)
            report = {
                "stack": {"torch": stack.torch, "cudnn": stack.cudnn, "gpu": stack.hardware},
                "devices": ["cuda" if stack.has_gpu else "cpu"],
                "compiled": number == 5,
                "status": draw.choice([1] * 9 + [125]),
                "findings": [{"advisory": each} for each in found],
                "reached": draw.sample(cases, draw.choice([0, 2, 9])),
            }
            check = decode(advice.CheckReport, report) if number else None
            given = (
                advice.advise(table, check.stack, check)
                if check
                else advice.advise_on(table, stack)
            )
            expected = [
                given.sentence,
                [advice.fix_of(each, given.moves) for each in check.findings] if check else [],
                [
                    [m.status.name.lower(), [f"{c} {e.letter}" for c, e in m.effects.items()]]
                    for m in given.moves
                ],
            ]
            assert page.evaluate(ADVISE, [stack.slug, check and json.dumps(report)]) == expected
            answers.add(given.answer)
    assert answers == {advice.MOVE, advice.STAY, advice.TOO_LITTLE}


@pytest.mark.long
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_advised_release_mends_the_program(page, project, name):
    old, program = PROGRAMS[name]
    project.write("train.py", f"import torch\nimport torch.nn.functional as F\n{program}")

    def check(env):
        return project.cli("check", "--json", f"--env={env}", "--", "train.py", env=OWN)

    path = project.write("check.json", check(f"conda-{old}").out)
    sentence = load(page, path)
    assert name in page.inner_text("#findings") and sentence.startswith("Move to torch ")
    said = project.cli("advisories", "--check", "check.json").out
    assert said.splitlines()[0] == sentence
    source = page.get_attribute(".move.chosen", "data-stack").partition("-")[0]
    after = check(source + "-" + re.match(r"Move to torch ([\d.]+)", sentence)[1])
    assert (after.status, json.loads(after.out)["findings"]) == (0, [])


def test_is_my_error_known(page):
    page.keyboard.press("/")
    page.keyboard.insert_text(ERROR)
    assert "found in" in page.inner_text("#matches")
    tab_to(page, "#matches a.name")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    said = page.inner_text("main").lower()
    assert all(each in said for each in ("trigger", "symptom", "found in", "fixed in", "report"))


def test_a_long_log_has_the_same_answer_after_back(page):
    page.fill("[name=q]", ERROR + " and so the workers shut down" * 100)
    answer = page.inner_text("#matches")
    with page.expect_navigation():
        page.locator("#matches a.name").first.click()
    page.go_back()
    page.reload()
    assert page.inner_text("#matches") == answer


def test_the_picture_counts_a_releases_faults(page, folder):
    listed = advisory_files.advisories("2.9.1")
    there = [each for each in listed if each["status"] in ("present", "likely present")]
    seen = sum(each["status"] == "present" for each in there)
    for choice in ("q=2.9.1", "q=torch+2.9", "release=2.9.1"):
        page.goto(f"{(folder / 'faults.html').as_uri()}?{choice}")
        count = page.inner_text("#count")
        assert count.startswith(f"{len(there)} faults") and f"on 2.9.1: {seen} seen" in count
    page.goto(f"{(folder / 'faults.html').as_uri()}?q=lstm+2.9.1")
    assert all("lstm" in e for e in page.locator("#picture .name:visible").all_inner_texts())
    page.fill("[name=q]", "")
    page.select_option("[name=release]", "")
    page.fill("[name=q]", "2.9.7")
    assert page.inner_text("#count") == "No run here has 2.9.7."


def test_a_release_on_which_a_case_passed_is_never_drawn_as_unmeasured(folder):
    for name, advisory in advisory_files.bundled().by_case.items():
        if len({ModeFamily.of(each.mode) for each in advisory.sightings}) == 1:
            said = (folder / f"cases/{name}.html").read_text()
            unmeasured = set(re.findall(r'title="([\d.]+): [a-z ]+, not measured"', said))
            assert unmeasured.isdisjoint(str(s.versions.torch) for s in advisory.sightings), name


def test_gpu_stacks_are_told_apart_on_a_phone_and_in_the_matrix(page, folder):
    labels = page.evaluate("DATA.stacks.filter((each) => each.cudnn).map(optionOf)")
    assert len({each[:24] for each in labels}) == len(labels) > 1
    page.goto(f"{(folder / 'matrix.html').as_uri()}?mode=cuda-native")
    heads = page.locator("#matrix thead div")
    assert "cuDNN 9.14.0" in " ".join(heads.all_inner_texts())
    assert heads.evaluate_all("all => all.every((each) => each.scrollWidth <= each.clientWidth)")


def test_the_matrix_counts_what_the_csv_holds_and_marks_timed_cells(page, folder):
    with (folder / "data/cells.csv").open() as file:
        rows = list(csv.DictReader(file))
    own = [each for each in rows if each["state"] != "other device"]
    page.goto((folder / "matrix.html").as_uri())
    assert page.inner_text("#count").startswith(f"{len(own):,} results")
    said = f"{len(rows):,} rows: one for each result, and {len(rows) - len(own):,} for"
    assert said in page.inner_text("#exported")
    page.goto(f"{(folder / 'matrix.html').as_uri()}?state=timed")
    timed = [each for each in own if each["median_s"]]
    assert page.inner_text("#count").startswith(f"{len(timed):,} results")
    assert page.locator("#matrix .sign.timed").count()
    assert 'class="timed"' in (folder / f"cases/{timed[0]['case']}.html").read_text()


def test_the_feed_tells_of_stacks_and_the_fuzz_page_of_what_was_found_here(folder):
    feed = (folder / "feed.xml").read_text()
    assert "judged differently" not in feed and feed.count(": since torch 2.") > 9
    assert "cases/sdpa_expanded_query.html" in (folder / "fuzz.html").read_text()
    assert 'href="fuzz.html"' in (folder / "index.html").read_text()


def test_what_changed_last_night(page):
    tab_to(page, "a[href='#last-night']")
    page.keyboard.press("Enter")
    assert page.locator("#last-night h2").bounding_box()["y"] < 700
    assert "ran. The newest result" in page.inner_text("#last-night")


def test_no_stack_is_called_safe_and_the_changes_between_releases_download(page, folder):
    stacks = page.inner_text("#stacks")
    assert "safe" not in stacks.lower() and "known faults (" in stacks
    assert "incomplete" not in stacks.lower()
    with (folder / "data/changes.csv").open() as file:
        assert "releases" in {row["between"] for row in csv.DictReader(file)}


def test_the_page_finds_what_doctor_is_held_to(page):
    def search(query):
        return page.evaluate("search", query)

    for example in searches.EXAMPLES["example"]:
        searches.check_example(search, example)
    assert [query for query in searches.EXAMPLES["quiet"] if search(query)] == []
    searches.check_reports(search)
    assert search("cholesky_invrese")[0] == "cholesky_inverse_jvp"


@pytest.mark.parametrize("stride", [499, pytest.param(1, marks=pytest.mark.long)])
def test_the_site_compare_and_the_advice_agree_on_pairs_of_stacks(page, folder, stride):
    page.goto((folder / "compare.html").as_uri())
    table = advisory_files.moves()
    moves = {(s.slug, m.to.slug): m for s in table.stacks for m in advice.advise_on(table, s).moves}
    pairs = list(itertools.permutations([each.slug for each in table.stacks], 2))[::stride]
    rows = histories.by_stack(archive.read([PUBLISHED]))
    run_of = functools.cache(
        lambda slug: next(stack_runs.as_run(rows[s]) for s in rows if names.slug(*s) == slug)
    )
    for old, new in {*pairs, *list(moves)[:: stride // 4 + 1]}:
        shown = page.evaluate(
            "([a, b]) => compare(stackCalled(a), stackCalled(b)).move", [old, new]
        )
        found = compare(run_of(old), run_of(new), advisories=advisory_files.bundled())
        assert shown["status"] == found.move.status.name.lower(), (old, new)
        assert shown["conclusion"] in comparison_report.for_terminal(found), (old, new)
        if move := moves.get((old, new)):
            assert move.status is found.move.status, (old, new)
            worse = {e.case for e in found.changes if e.kind.name in ("NEW_FAILURE", "CHANGED")}
            assert set(move.cases(*HARMS, Effect.MAY_BRING)) == worse, (old, new)
            assert set(move.cases(FIXES)) <= {each.case for each in found.of(ChangeKind.FIXED)}
