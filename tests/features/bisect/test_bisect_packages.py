"""Bisects over a package's releases, which are small wheels beside this torch."""

import json
import tarfile

import pytest

from torchrepro import cli
from torchrepro.model.environments import Environment
from torchrepro.model.errors import UserError
from torchrepro.services import environments
from torchrepro.services.interpreter import Interpreter
from wheel_support import wheel

CASE = """
    @case(needs="scales")
    def doubled(make):
        import scales
        x = make.randn(8)
        return lambda: {"y": x * (2 if make.is_reference else scales.SCALE)}
"""


@pytest.fixture
def offered(project):
    """`scales` goes wrong in 1.3, and its 1.2 needs a torch that there is not."""
    for minor in range(6):
        source = {"scales.py": f"SCALE = {2 if minor < 3 else 3}"}
        needs = ["torch<1" if minor == 2 else "torch"]
        wheel(project.path / "wheels", "scales", f"1.{minor}", source, needs)
    project.write("offline.toml", 'wheelhouse = "wheels"')
    return Environment("offline", wheelhouse=str(project.path / "wheels"))


def bisected(project, *words):
    search = ["--env", "offline.toml", "--package", "scales", "1.1..1.3"]
    result = project.cli("bisect", *search, "--json", *words)
    found = json.loads(result.out)
    assert (result.status, found["kind"], found["untested"]) == (0, "break", ["scales 1.2"])
    assert (found["before"]["name"], found["after"]["name"]) == ("scales 1.1", "scales 1.3")
    assert "installing scales==1.2 failed" in found["tried"]["scales 1.2"]
    return result


def test_a_command_is_followed_round_a_release_that_does_not_install(project, offered):
    project.write("train.py", "import scales\nassert scales.SCALE == 2")
    bisected(project, "--", "train.py")


@pytest.mark.long
def test_a_case_is_followed(project, offered):
    bisected(project, project.case(CASE), "--mode", "cpu-native")


def test_a_package_that_depends_on_it_does_not_bring_its_newest_release(project, offered):
    wheel(project.path / "wheels", "weights", "1.0", {"weights.py": ""}, ["scales"])
    rung = offered.with_release("scales", "1.1")
    laid = environments.with_packages(Interpreter(), rung, ["weights"], print)
    folder = project.path / laid.env["PYTHONPATH"].partition(":")[0]
    assert sorted(each.name for each in folder.glob("*.dist-info")) == [
        "scales-1.1.dist-info",
        "weights-1.0.dist-info",
    ]


def test_a_release_with_no_wheel_is_not_passed_over(project, offered):
    (project.path / "wheels/scales-1.4-py3-none-any.whl").unlink()
    about = project.write("PKG-INFO", "Metadata-Version: 2.2\nName: scales\nVersion: 1.4\n")
    with tarfile.open(project.path / "wheels/scales-1.4.tar.gz", "w:gz") as archive:
        archive.add(about, "scales-1.4/PKG-INFO")
    rungs = environments.releases(offered, "Scales", "1.3..latest", (), print)
    assert [each.name for each in rungs] == ["scales 1.3", "scales 1.4", "scales 1.5"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("scale 1.0..1.5", "no release of scale is on offer"),
        ("scales 1.0..1.9", "scales 1.9 is not on offer; the nearest are 1.4, 1.5"),
        ("scales 1.5..1.0", "is reversed"),
        ("scales 1.5", "is no range"),
        ("scales>1 1.0..1.5", "is no package's name"),
        ("torch 2.0..2.1", "search with --torch"),
        ("scales 1.0..1.5 --with scales==1.1", "--package chooses the version of scales"),
    ],
)
def test_a_slip_is_explained(project, offered, capsys, words, complaint):
    base = ["--env", str(project.path / "offline.toml")]
    assert cli.main(["bisect", "sdpa_nan_query", *base, "--package", *words.split()]) == 2
    assert complaint in capsys.readouterr().err


def test_a_file_cannot_pin_a_release_that_a_run_would_not_install(project):
    with pytest.raises(UserError, match="'pinned' is no key"):
        environments.find(str(project.write("mine.toml", 'pinned = "scales==1.1"')))


@pytest.mark.long
def test_the_release_that_mended_a_real_kernel(project):
    """It needs a network."""
    search = ["--package", "liger-kernel", "0.5.2..0.5.4", "--repeat", "1", "--json"]
    found = json.loads(project.cli("bisect", "liger_rope_row_positions", *search).out)
    assert (found["kind"], found["after"]["name"]) == ("fix", "liger-kernel 0.5.3")
    assert found["before"]["stack"]["liger_kernel"] == "0.5.2"
