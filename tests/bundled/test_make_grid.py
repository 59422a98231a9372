import gzip
import runpy
import sys

import pytest

from dashboard_support import Results, both
from support import ROOT, STACK, cell
from torchrepro.services.history import store
from torchrepro.shared.messages.outcomes import JUDGE_VERSION

CASE, OTHER = "sdpa_nan_query", "median_expanded"
TOOL = runpy.run_path(str(ROOT / "tools/make_grid.py"))


def packed(path, folder):
    folder.mkdir(exist_ok=True)
    (folder / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    return folder / f"{path.name}.gz"


def test_a_whole_grid_replaces_its_devices_last_one_and_other_judges(tmp_path):
    results, published, partial = Results(tmp_path), tmp_path / "published", tmp_path / "partial"
    now = {"judge": JUDGE_VERSION}
    gone = {
        packed(results.run(both(OTHER), torch="1.12.1", **now), published),
        packed(results.run(both(OTHER), torch="2.12.1", judge=1), partial),
        packed(results.run(both(CASE), torch="2.13.0", **now), partial),
    }
    packed(results.run([cell(CASE, mode="cuda-native")], stack=STACK, **now), published)
    packed(results.run(both(CASE), torch="2.13.0", liger_kernel="0.5.2", **now), partial)
    packed(results.run(both(CASE), torch="2.13.0", cpu_isa="SVE256", **now), partial)
    grid = [store.read_run(results.run(both(CASE), torch="2.13.0", **now))]
    assert set(TOOL["superseded"](published, grid, is_whole=True)) == gone


def test_only_a_whole_grid_is_published_and_it_retires_only_what_it_covers(tmp_path, monkeypatch):
    results, published = Results(tmp_path), tmp_path / "published"
    covered = packed(results.run(both(CASE), torch="2.13.0"), published)
    kept = [
        results.run(both(CASE), both(OTHER), torch="2.13.0"),
        results.run(both(CASE), torch="2.13.0", liger_kernel="0.5.2"),
        results.run(both(CASE), torch="2.12.1"),
    ]
    kept = [packed(each, published) for each in kept]
    results.folder = tmp_path / "grid"
    results.folder.mkdir()

    def make(*words):
        words = ["--no-run", "--only=conda-2.13.0", f"--results={results.folder}", *words]
        monkeypatch.setattr(sys, "argv", ["make_grid", f"--cases={CASE}", *words])
        return TOOL["main"]()

    how = {"env": "conda-2.13.0", "torch": "2.13.0", "judge": JUDGE_VERSION}
    for cells, finished in (
        (both(CASE), False),
        (both(OTHER), True),
        (both(CASE, "inconclusive"), True),
    ):
        results.run(cells, finished=finished, **how).rename(results.folder / "run-4.jsonl")
        assert make(f"--into={published}") == 125 and covered.exists()
    new = results.run(both(CASE), **how)
    with pytest.raises(SystemExit):
        make()
    assert make(f"--into={published}") == 0
    assert set(published.iterdir()) == {*kept, published / f"{new.name}.gz"}
    assert store.read_run(published / f"{new.name}.gz") == store.read_run(new)
