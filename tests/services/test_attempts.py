"""An attempt that could not start is what `latest` names."""

import pytest

from dashboard_support import Results, both
from support import step_case
from torchrepro.cli import main
from torchrepro.shared.messages.outcomes import JUDGE_VERSION

COMPARE = ["compare", "latest~1", "latest"]


@pytest.fixture
def results(project, monkeypatch):
    """Two older runs, between which nothing broke."""
    monkeypatch.chdir(project.path)
    project.case(step_case("pass"))
    project.write("broken", "#!/bin/sh\necho No module named torch >&2; exit 1\n").chmod(0o755)
    project.write("environments/next.toml", 'torch = "2.5.1"\nwheelhouse = "../absent"')
    found = Results(project.path)
    found.run(both())
    found.run(both())
    assert main(COMPARE) == 0
    return found


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("torchrepro run case_mine.py --python ./broken", "No module named torch"),
        ("torchrepro run case_mine.py --env next", "no such wheelhouse"),
        ("torchrepro nightly case_mine.py --env next", "no such wheelhouse"),
        ("pytest case_mine.py --repro-python ./broken", "No module named torch"),
        ("pytest case_mine.py --repro-env next", "no such wheelhouse"),
    ],
)
def test_latest_meets_an_attempt_that_could_not_start(project, results, capsys, command, cause):
    assert project.finish(project.start(*command.split())).status != 0
    capsys.readouterr()
    assert main(COMPARE) == main(["accept", "latest"]) == 125
    said = capsys.readouterr().err
    assert "latest is an attempt that could not start" in said and cause in said
    assert str(project.path) not in next(results.folder.glob("unstarted-*")).read_text()
    assert main(["compare", "latest~2", "latest~1"]) == 0
    assert not results.build().damaged


def test_a_retry_that_starts_replaces_the_attempt(project, results):
    words = ["run", "case_mine.py", "--no-timing"]
    assert main([*words, "--mode=cpu-natve"]) == 2
    assert main(COMPARE) == 125
    assert project.cli(*words, "--mode=cpu-native").status == 0
    assert not list(results.folder.glob("unstarted-*"))
    assert project.runs()[-1].header.judge == JUDGE_VERSION
