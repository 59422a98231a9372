"""Case files are told from other files without running either."""

import pytest

from torchrepro.services.case_files import is_case_file, is_helper

FUNCTION = "def conv(m): ..."
HELPERS = {
    "helpers.py": "from torchrepro import case",
    "kit/__init__.py": "from .inner import standard",
    "kit/inner.py": "import kit\nimport torchrepro as t\nstandard = t.case()",
    "unrelated.py": "def case(): ...",
}


@pytest.mark.parametrize(
    ("name", "source", "is_case"),
    [
        ("case_a.py", f"import torch, torchrepro\n@torchrepro.case()\n{FUNCTION}", True),
        ("mine.py", f"import os; import torchrepro as t\n@t.case()\n{FUNCTION}", True),
        ("mine.py", f"from helpers import *\n@case()\n{FUNCTION}", True),
        ("mine.py", f"from helpers import case as bug\n@bug()\n{FUNCTION}", True),
        ("case_a.py", f"import kit\n{FUNCTION}\nconv = kit.standard(conv)", True),
        ("case_a.py", "from installed import bug\n@bug\ndef conv(make): ...", True),
        ("case_a.py", "from torchrepro import case\ndef (", True),
        ("case_a.py", "from pytest_cases import case\n@case(id='a')\ndef case_a(): ...", False),
        ("case_a.py", f"from unrelated import case\n@case()\n{FUNCTION}", False),
        ("case_a.py", "def (", False),
        ("exported.py", "import torch\ncase = dict\n@case()\ndef conv(make): ...", False),
        ("bug.py", f"import torch\nimport helpers\n@torch.no_grad()\n{FUNCTION}", False),
        ("bug.py", "# Written from torchrepro's case\nimport torch", False),
    ],
)
def test_what_counts_as_a_case_file(tmp_path, name, source, is_case):
    (tmp_path / "kit").mkdir()
    for path, text in {**HELPERS, name: source}.items():
        (tmp_path / path).write_text(text)
    assert is_case_file(tmp_path / name) is is_case


def test_a_helper_is_a_file_that_a_neighbour_imports(tmp_path):
    (tmp_path / "case_a.py").write_text("from case_tools import case")
    assert [is_helper(tmp_path / each) for each in ("case_tools.py", "case_a.py")] == [True, False]
