from support import cell
from torchrepro.model.summaries import summary


def test_the_table_marks_what_a_pass_does_not_show():
    cells = [
        cell(mode="cuda-native", backend=("native",), checked=False),
        cell(mode="cuda-cudnn-default", backend=("native",)),
        cell(mode="cuda-cudnn-benchmark", backend=("cudnn",)),
    ]
    _, row, *key = summary.matrix(cells)
    assert row.split() == ["conv[reported]", "pass?", "pass*", "pass"]
    assert "never reached" in key[0]
