"""`--resume` continues a run, whatever stopped it and whatever has changed since."""

import sys

import pytest

from support import ROOT, STACK, cell, run, step_case, wait_for
from torchrepro.model.errors import UserError
from torchrepro.services.history import resumed, store
from torchrepro.shared.messages.outcomes import JUDGE_VERSION

RESUME = ("run", "--resume", "--no-timing", "--mode=cpu-native")


def counting(name, body="pass"):
    """A case that notes each time that it runs."""
    return step_case(body, name, set_up=f"print('{name}', file=open('ran', 'a'), flush=True)")


def ran(project):
    path = project.path / "ran"
    names = sorted(set(path.read_text().split())) if path.exists() else []
    path.unlink(missing_ok=True)
    return names


def test_only_what_is_missing_changed_or_inconclusive_runs_again(project):
    bodies = {"same": "pass", "bad": "y = -y", "edited": "y = -y", "gone": "pass"}
    bodies["unsure"] = "if not os.path.exists('mended'): return {}"
    for name, body in bodies.items():
        project.case(counting(name, body), f"mine/case_{name}.py")
    assert project.cli(*RESUME, "mine").status == 1
    assert ran(project) == sorted(bodies)
    (first,) = project.runs()

    project.case(counting("edited"), "mine/case_edited.py")
    project.case(counting("added"), "mine/case_added.py")
    (project.path / "mine/case_gone.py").unlink()
    project.write("mended", "")
    result = project.cli(*RESUME, "mine", "-n", "2")
    assert ran(project) == ["added", "edited", "unsure"]
    assert (result.status, "new failures: 1 cell of 1 case" in result.out) == (1, True)
    assert "resumed: 3 cells run, 2 kept; 1 dropped" in result.out
    (second,) = project.runs()
    assert (second.header, bool(second.finished)) == (first.header, True)
    assert sorted((each.case, each.outcome.value) for each in second.cells) == [
        ("added", "pass"),
        ("bad", "wrong"),
        ("edited", "pass"),
        ("same", "pass"),
        ("unsure", "pass"),
    ]

    # Cells that are not selected stay, count, and meet today's expectations.
    another_mode = (*RESUME[:-1], "--mode=cpu-onednn", "mine/case_same.py")
    assert (project.cli(*another_mode).status, ran(project)) == (1, ["same"])
    project.write("expectations.toml", "[[known]]\ncase = 'bad'")
    assert (project.cli(*another_mode).status, ran(project)) == (0, [])
    assert [len(each.cells) for each in project.runs()] == [6]

    project.cli(*another_mode, "--seed=1")
    assert (ran(project), len(project.runs())) == (["same"], 2)


def test_a_killed_run_goes_on_and_two_cannot_resume_at_once(project):
    waits = "while not os.path.exists('go'): open('waiting', 'w'); time.sleep(0.05)"
    project.case(counting("first") + counting("second", waits))
    process = project.start("torchrepro", *RESUME, "case_mine.py")
    try:
        wait_for((project.path / "waiting").exists)
        rival = project.cli(*RESUME, "case_mine.py")
        assert (rival.status, "another command is resuming" in rival.err) == (2, True)
    finally:
        process.kill()
        project.write("go", "")
        process.communicate()
    (path,) = (project.path / "results").glob("*.jsonl")
    with path.open("a") as file:
        file.write('{"kind": "cell", "ca')
    ran(project)
    assert (project.cli(*RESUME, "case_mine.py").status, ran(project)) == (0, ["second"])
    (whole,) = project.runs()
    assert ([each.case for each in whole.cells], bool(whole.finished)) == (
        ["first", "second"],
        True,
    )


def test_a_file_that_cannot_be_replaced_stays_whole_and_the_run_is_saved(tmp_path):
    folder = tmp_path / "results"
    folder.mkdir()
    old = run(cell("old"))
    first = store.RunWriter(folder, old.header)
    first.add(*old.cells)
    writer = resumed.ResumedWriter(first.path, store.read_run(first.path))
    folder.rename(tmp_path / "moved")
    folder.write_text("")
    writer.add(cell("new"))
    writer.end()
    with pytest.raises(UserError, match="the whole run is saved as") as raised:
        writer.rescue()
    saved = store.find_run(str(raised.value).rpartition(" as ")[2], folder)
    assert [each.case for each in saved.cells] == ["old", "new"]
    assert store.read_run(tmp_path / "moved" / first.path.name).cells == old.cells


@pytest.mark.parametrize("other", [{"seed": 1}, {"judge": 1}, {"timed": True}, {"stack": STACK}])
def test_a_run_that_was_made_in_another_way_is_not_continued(tmp_path, runner, other):
    ours = {"stack": runner.stack, "judge": JUDGE_VERSION, "timed": False}
    older = store.RunWriter(tmp_path, run(id="a", **ours).header)
    store.RunWriter(tmp_path, run(id="b", started="2026-02-01", **{**ours, **other}).header)
    assert resumed.find(tmp_path, run(**ours).header) == older.path


def test_the_ladder_script_goes_on_past_a_rung_that_cannot_run(project):
    ladder = f"interpreter = '{sys.executable}'\nwheelhouse = '.'\n[ladder]\ncudnn = ['1.1', '1.2']"
    project.write("two.toml", ladder)
    path = f"{ROOT / 'examples'}:{ROOT / 'harness'}"
    result = project.finish(project.start("run_ladder", "two.toml", env={"PYTHONPATH": path}))
    assert result.status != 0
    assert ["1.2: exit status" in result.out, "1.1: exit status" in result.out] == [True, True]


def test_a_cell_runs_again_once_a_file_that_it_imports_has_changed(project):
    project.write("lib/scales.py", "SCALE = 1")
    body = "sys.path.append('lib')\nimport scales\ny = y * scales.SCALE"
    project.case(counting("scaled", body))
    for status, names in ((0, ["scaled"]), (0, []), (1, ["scaled"])):
        if status:
            project.write("lib/scales.py", "SCALE = -1")
        assert (project.cli(*RESUME, "case_mine.py").status, ran(project)) == (status, names)
