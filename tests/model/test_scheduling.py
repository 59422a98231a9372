from dataclasses import replace

from torchrepro.model.running.scheduling import sort_key
from torchrepro.shared.protocol import CaseInfo, ControlInfo, VariantInfo

PLAIN = VariantInfo()
CASES = [CaseInfo(f"case{number}", "", "", (PLAIN,)) for number in range(40)]


def test_long_cells_start_before_most_others_and_controls_come_last():
    usual = sorted(sort_key(each, PLAIN) for each in CASES)
    for long in (replace(PLAIN, heavy=True), replace(PLAIN, memory=7)):
        assert max(sort_key(each, long) for each in CASES) < usual[len(usual) // 3]
    measured = replace(PLAIN, control=ControlInfo("twin", 2, "time"))
    assert min(sort_key(each, measured) for each in CASES) > usual[-1]


def test_only_a_long_variants_modes_are_kept_apart():
    def keys(variant):
        return {sort_key(CASES[0], variant, mode) for mode in ("cpu-native", "cuda-native")}

    assert (len(keys(PLAIN)), len(keys(replace(PLAIN, heavy=True)))) == (1, 2)
