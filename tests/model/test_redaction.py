import pytest

from torchrepro.model.cells.redaction import Redactor


@pytest.mark.parametrize(
    ("said", "published"),
    [
        ("at /opt/env/lib/conv.py:3", "at conv.py:3"),
        ("no file '/data/my set/x.bin'", "no file 'x.bin'"),
        ("in /home/ada l/work/case.py", "in case.py"),
        ("ada on node-7 failed", "<name> on <name> failed"),
        ("adaptive pooling, a / b, q/k/v", "adaptive pooling, a / b, q/k/v"),
        (
            "see https://u:pw@example.org/a/b?token=abc",
            "see https://example.org/a/b?token=<secret>",
        ),
        ("key 12345678abc", "key <secret>"),
    ],
)
def test_redaction(said, published):
    redactor = Redactor(["ada", "node-7"], ["/home/ada l/work"], {"HF_TOKEN": "12345678abc"})
    assert redactor.text(said) == published
