"""Bisects over real interpreters. Each is this torch, with a variable for its place."""

import dataclasses
import json
import shutil
import signal
import subprocess
import sys

import pytest

from support import STACK, cell, step_case, wait_for
from torchrepro.features.bisect import report, results, trials
from torchrepro.features.bisect.case_trials import CaseTrials
from torchrepro.features.bisect.results import Bisection, Flip, VersionResult
from torchrepro.features.bisect.trials import BisectRequest
from torchrepro.model.changes.search import Likeness
from torchrepro.shared.messages.progress import Timing

PLACE = "place = int(os.environ['PLACE'])"
LOG = "open('log', 'a').write(f'{place}\\n')"


def ladder(project, count, broken=()):
    words = []
    for place in range(count):
        body = "exit 1" if place in broken else f'PLACE={place} exec "{sys.executable}" "$@"'
        project.write(f"v{place}", f"#!/bin/sh\n{body}\n").chmod(0o755)
        words += ["--python", f"./v{place}"]
    return [*words, "--mode", "cpu-native"]


def bisected(project, body, count, *words, broken=()):
    project.case(step_case(body, set_up=PLACE))
    result = project.cli(
        "bisect", "case_mine.py", *ladder(project, count, broken), "--json", *words
    )
    return result.status, json.loads(result.out)


def names(flip):
    return flip["kind"], flip["before"]["name"], flip["after"]["name"]


def test_it_steps_round_what_gives_no_answer_and_says_that_a_range_is_left(project):
    body = "if place == 2: raise OSError('another failure')\nif place > 2: y = -y"
    status, found = bisected(project, body, 6, broken=(0, 3, 5))
    assert (status, names(found), found["confirmed"]) == (0, ("break", "./v1", "./v4"), True)
    assert found["untested"] == ["./v2", "./v3"]
    assert (found["before"]["outcome"], found["after"]["outcome"]) == ("pass", "wrong")
    assert {"torch", "cudnn"} <= found["after"].keys()


@pytest.mark.long
def test_it_finds_the_fix_of_a_plain_script(project):
    project.write("bug.py", f"import os\n{PLACE}\nassert place >= 2")
    result = project.cli("bisect", "bug.py", *ladder(project, 3))
    assert "is fixed in `./v2`" in result.out


@pytest.mark.long
def test_ends_that_agree_get_the_offer_of_a_scan_which_finds_both_flips(project):
    status, found = bisected(project, "if place == 1: y = -y", 3)
    assert (status, found["before"], found["why_not"]) == (125, None, "the two ends agree")
    _, found = bisected(project, "if place == 1: y = -y", 3, "--scan")
    assert list(map(names, found["flips"])) == [("break", "./v0", "./v1"), ("fix", "./v1", "./v2")]


@pytest.mark.long
def test_a_flaky_case_is_repeated(project):
    body = f"{LOG}\nif place and len(open('log').readlines()) % 3 == 0: os.abort()"
    status, found = bisected(project, body, 3)
    assert (status, names(found), found["flaky"]) == (0, ("break", "./v0", "./v1"), True)


@pytest.mark.long
def test_a_fault_that_a_fork_hides_is_found(project):
    _, found = bisected(project, "if place and 'child' in sys.argv: os.abort()", 2)
    assert names(found) == ("break", "./v0", "./v1")


@pytest.mark.long
@pytest.mark.parametrize(("slow", "kind"), [("place == 2", "slowdown"), ("place < 2", "speedup")])
def test_it_follows_a_change_of_speed(project, slow, kind):
    _, found = bisected(project, f"time.sleep(0.1 if {slow} else 0.02)", 3, "--slower", "2")
    assert names(found) == (kind, "./v1", "./v2")


@pytest.mark.long
def test_a_first_step_that_never_ends_is_a_slowdown_and_wrong_values_are_not_timed(project):
    body = "if place == 1: y = -y\nif place == 2: time.sleep(600)"
    _, found = bisected(project, body, 3, "--slower", "2", "--timeout", "3")
    assert (names(found), found["untested"]) == (("slowdown", "./v0", "./v2"), ["./v1"])


@pytest.mark.long
def test_it_resumes_after_ctrl_c(project):
    body = f"{LOG}\nif place == 1 and not os.path.exists('go'): time.sleep(600)\nif place: y = -y"
    project.case(step_case(body, set_up=PLACE))
    words = ["bisect", "case_mine.py", *ladder(project, 3)]
    process, log = project.start("torchrepro", *words), project.path / "log"
    wait_for(lambda: log.exists() and "1" in log.read_text(), 300)
    process.send_signal(signal.SIGINT)
    assert project.finish(process).status == 130
    project.write("go", "")
    log.unlink()
    assert "breaks in `./v1`" in project.cli(*words).out
    assert "2" not in log.read_text()


@pytest.mark.skipif(not shutil.which("git"), reason="no git")
def test_git_bisect_run(project):
    def git(*words):
        identity = ["-c", "user.name=tests", "-c", "user.email=tests@example.org"]
        return subprocess.check_output(["git", *identity, *words], cwd=project.path, text=True)

    git("init", "-q")
    project.case(step_case("import layer; y = layer.double(x)"))
    for number, factor in enumerate(["2", "2", "2; import missing", "2", "2.02", "2.02"]):
        project.write("layer.py", f"# {number}\nFACTOR = {factor}\ndouble = lambda x: x * FACTOR")
        git("add", "*.py")
        git("commit", "-qm", f"change {number}")
    git("bisect", "start", "HEAD", "HEAD~5")
    command = ["-B", "-m", "torchrepro", "run", "case_mine.py", "--mode=cpu-native", "--no-timing"]
    git("bisect", "run", sys.executable, *command)
    assert git("log", "-1", "--format=%s", "refs/bisect/bad") == "change 4\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "say what to search"),
        (["--torch", "2.6..2.4"], "reversed"),
        (["--ladder", "conda"], "did you mean 'conda-cpu'"),
        (["--python", "/no/python"], "no such interpreter"),
        (["--ladder", "torch", "--slower", "0.5"], "above 1"),
    ],
)
def test_bad_usage(project, words, message):
    result = project.cli("bisect", "maml_second_order", *words)
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert message in result.err


@pytest.mark.parametrize(
    ("tries", "reply"),
    [
        ([cell(), cell()], Likeness.OLD),
        ([cell(), cell(outcome="wrong", signature="y off by 1e-1")], Likeness.NEW),
        ([cell(), cell(outcome="wrong", signature="y has NaN")], Likeness.UNKNOWN),
        ([cell(outcome="skip")], Likeness.UNKNOWN),
        ([cell(checked=False)], Likeness.UNKNOWN),
        ([], Likeness.UNKNOWN),
    ],
)
def test_only_the_followed_failure_counts(tries, reply):
    new = cell(outcome="wrong", signature="y off by 1e0")
    assert results.answer(VersionResult("v", STACK, tuple(tries)), cell(), new) is reply


def off_by(order):
    return cell(outcome="wrong", signature=f"y off by 1e{order}")


def test_ends_differ_when_their_errors_do_by_more_than_rounding():
    assert results.flip_between(off_by(-3), off_by(2)) == "change"
    assert results.flip_between(off_by(-3), off_by(-2)) is None
    assert results.flip_between(off_by(-3), cell(checked=False)) is None
    between = [VersionResult("v", STACK, (off_by(order),)) for order in (-3, -2, -1, 0, 2)]
    replies = [results.answer(each, off_by(-3), off_by(1)).value for each in between]
    assert replies == ["old", "old", "unknown", "new", "new"]


@pytest.mark.parametrize(
    ("part", "first", "second", "warns"),
    [
        ("torch", "2.10.0", "2.9.1+cu128", True),
        ("torch", "2.9.1", "2.10.0", False),
        ("torch", "2.9.1+cu130", "2.9.1+cpu", False),
        ("torch", "mine", "2.9.1", False),
        ("cudnn", "9.19.0", "9.9.0", True),
    ],
)
def test_stacks_given_newest_first_get_a_warning(part, first, second, warns):
    seen = [VersionResult(v, dataclasses.replace(STACK, **{part: v})) for v in (first, second)]
    found = Bisection("c", "v", "cpu-native", None, (), (), 0, warning=results.order_warning(seen))
    assert ("not oldest first" in report.for_markdown(found, "again")) is warns


def test_progress_from_another_judge_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHREPRO_CACHE", str(tmp_path))
    (tmp_path / "case_mine.py").touch()
    request, said = BisectRequest(tmp_path / "case_mine.py", ()), []
    CaseTrials(request, request.subject, said.append).saved.add(
        "entry", VersionResult("v", STACK, (cell(),))
    )
    assert CaseTrials(request, request.subject, said.append).saved.seen
    monkeypatch.setattr(trials, "JUDGE_VERSION", trials.JUDGE_VERSION + 1)
    assert not CaseTrials(request, request.subject, said.append).saved.seen


def test_a_slow_first_step_counts_only_when_it_is_long():
    def timed(first):
        return cell(timing=Timing(0.001, first))

    assert results.slowdown(timed(0.01), timed(0.1)) == (1, "step")
    assert results.slowdown(timed(0.1), timed(90)) == (900, "first step")
    assert results.slowdown(timed(0.1), cell(outcome="timeout", duration_s=120))[0] == 1200


def test_a_disturbed_round_is_no_slowdown():
    calm, crowded = (Timing(s, samples_s=(s,), disturbed=s > 1) for s in (1, 5))
    taken = [(calm, crowded), (calm, calm), (calm, crowded)]
    assert results.slowdown(*trials.timed_cells([cell(), cell()], taken)) == (1, "step")


def test_the_report_offers_a_scan_and_warns_of_an_unconfirmed_answer():
    def written(*flips):
        return report.for_markdown(Bisection("c", "v", "cpu-native", None, flips, (), 4), "again")

    sides = [results.side(VersionResult(name, STACK, (cell(),))) for name in "ab"]
    assert "--scan" in written()
    assert "did not confirm" in written(Flip("break", *sides))
