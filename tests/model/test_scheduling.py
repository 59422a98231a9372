from dataclasses import dataclass, replace

import pytest

from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.modes import MODES
from torchrepro.model.running import scheduling
from torchrepro.shared.messages.case_info import CaseInfo, ControlInfo, VariantInfo
from torchrepro.shared.messages.stacks import Mode

PLAIN = VariantInfo()
CASES = [CaseInfo(f"case{number}", "", "", (PLAIN,)) for number in range(40)]


def keys(variant=PLAIN, mode="cuda-native", seconds=0.3, **changes):
    cases = [replace(each, **changes) for each in CASES]
    return sorted(scheduling.sort_key(each, variant, MODES[mode], seconds) for each in cases)


def test_long_cells_start_before_most_others_and_controls_come_last():
    assert max(keys(seconds=20)) < keys()[len(CASES) // 3]
    assert min(keys(replace(PLAIN, control=ControlInfo("twin", 2, "time")))) > keys()[-1]


def test_cells_that_autotune_come_first_and_together():
    others = keys(seconds=20) + keys(mode="cuda-cudnn-benchmark") + keys(family="conv")
    assert max(keys(mode="cuda-cudnn-benchmark", family="conv")) < min(others)


def test_a_cell_is_expected_to_take_what_it_took_or_what_its_kind_does():
    def seconds(mode, variant=PLAIN):
        cell = CellId("case", "reported", mode)
        return scheduling.seconds(cell, variant, MODES[mode], {"case[reported-cpu-onednn]": 7}, 4)

    heavy = seconds("cpu-native", replace(PLAIN, heavy=True))
    assert seconds("cpu-native") < seconds("cpu-compile") < seconds("cpu-onednn") == 7 < heavy
    assert seconds("cpu-onednn", replace(PLAIN, control=ControlInfo("twin", 2, "time"))) == 4 * 7


@dataclass(eq=False)
class Item:
    mode: Mode
    seconds: float
    sort_key: float = 0.5


def test_no_long_cell_is_dealt_behind_another_and_each_compiler_starts_at_once():
    long = [Item(MODES["cuda-native"], 20) for _ in range(8)]
    compiled = [Item(MODES[name], 2) for name in ("cpu-compile", "cuda-compile") * 4]
    cells = [*long, *compiled, *(Item(MODES["cpu-native"], 0.3) for _ in range(30))]
    dealt = scheduling.dealt(cells, workers=4)
    assert set(dealt[:8:2]) == {*compiled[:2], *long[:2]}
    assert [each.seconds for each in dealt[1:8:2]] == [0.3] * 4
    assert (len(dealt), set(dealt)) == (len(cells), set(cells))


def test_the_time_left_does_not_count_the_cells_of_a_resumed_run():
    assert scheduling.seconds_left(60, done=0.25, kept=0) == pytest.approx(180)
    assert scheduling.seconds_left(60, done=0.25, kept=0.5) == pytest.approx(60)
    assert scheduling.seconds_left(60, done=0, kept=0.5) is None
