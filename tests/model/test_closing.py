from dataclasses import replace

import pytest

from support import ROOT, STACK, cell
from torchrepro.model.cells.records import Absence, Expected
from torchrepro.model.summaries import closing, summary
from torchrepro.services.history import store

FOOTER = ["left out: a", "left out: b", "results: c", "the full table: d", "error: e"]


def test_a_gpu_run_says_how_many_known_faults_are_present_and_names_the_silent_ones():
    run = store.read_run(ROOT / "results/published/20270102-121118-39efc9.jsonl.gz")
    # As if expectations knew them, since an advisory's words take a line for each case.
    cells = [replace(c, advisory=None) for c in run.cells if c.case.startswith(("conv", "sdpa"))]
    known = [each for each in cells if each.expected is Expected.KNOWN]
    silent = {each.case for each in known if each.outcome.value == "wrong"}
    lines = closing.lines(run.header.stack, [*map(summary.abridged, cells)], footer=FOOTER)
    text = "\n".join(lines)
    assert len(lines) <= 23 and lines[0].startswith("Python") and len(silent) > 10
    assert f"{len({each.case for each in known})} present, {len(silent)} of them silent" in text
    assert silent <= set(text.replace(",", " ").split())


@pytest.mark.parametrize("count", [2, 2000])
def test_no_list_crowds_out_another_however_large_the_run(count):
    kinds = {
        "new": {"outcome": "error", "signature": "Error: x"},
        "unsure": {"outcome": "inconclusive"},
        "mended": {"expected": Expected.FIXED},
        "silent": {"outcome": "wrong", "expected": Expected.KNOWN, "message": "one\ntwo"},
        "blind": {"checked": False, "notes": ("no\nreference",)},
        "skipped": {"outcome": "skip", "message": "needs\nmore"},
    }
    cells = [cell(f"{name}{n}", **rest) for name, rest in kinds.items() for n in range(count)]
    cells.append(cell(outcome="skip", message="no GPU", absence=Absence.NO_GPU))
    named = {each.id for each in cells}
    text = "\n".join(closing.lines(STACK, cells, named=named, footer=FOOTER))
    assert text.count("\n") < 23 and text.endswith("\n".join(FOOTER))
    assert all(f"  {name}0" in text for name in kinds if name != "skipped")
    assert f"  {'skipped0, skipped1' if count == 2 else '2000 cases'}: needs more" in text
    assert f"passed: {2 * count:,} cells, {count:,} of them unchecked" in text
    assert "silent0[reported] in cpu-native: one (and more: -v shows all)" in text
