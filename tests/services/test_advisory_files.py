"""`torchrepro.advisories()`."""

import json
import subprocess
import sys

import pytest

import torchrepro
from torchrepro.cli import main


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({}, []),
        ({"torch": "2.5.1+cu121"}, ["--torch=2.5.1"]),
        ({"torch": "2.11", "cudnn": 91900}, ["--torch=2.11", "--cudnn=9.19.0"]),
    ],
)
def test_it_gives_what_the_command_prints(capsys, asked, words):
    assert main(["advisories", "--json", *words]) == 0
    assert torchrepro.advisories(**asked) == json.loads(capsys.readouterr().out) != []


@pytest.mark.parametrize(("version", "advice"), [("2.51", "did you mean 2.5.1"), (2.10, "quotes")])
def test_a_slip_in_a_version_is_refused(version, advice):
    with pytest.raises(ValueError, match=advice):
        torchrepro.advisories(version)


def test_it_does_not_import_torch():
    code = "import sys, torchrepro; torchrepro.advisories('2.5'); sys.exit('torch' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0
