import runpy
import sys

import pytest

from dashboard_support import Results, both
from support import ROOT, STACK
from torchrepro.services.history import store
from torchrepro.shared.messages.outcomes import JUDGE_VERSION

CASE, OTHER = "sdpa_nan_query", "median_expanded"


def test_only_a_whole_grid_is_published_and_it_retires_only_what_it_covers(tmp_path, monkeypatch):
    main = runpy.run_path(str(ROOT / "tools/make_grid.py"))["main"]
    results = Results(tmp_path)
    covered = results.run(both(CASE), torch="2.13.0")
    kept = [
        results.run(both(CASE), both(OTHER), torch="2.13.0"),
        results.run(both(CASE), torch="2.13.0", liger_kernel="0.5.2"),
        results.run(both(CASE), torch="2.13.0", stack=STACK),
        results.run(both(CASE), torch="2.12.1"),
    ]
    published, results.folder = results.folder, tmp_path / "grid"
    results.folder.mkdir()

    def make(*words):
        words = ["--no-run", "--only=conda-2.13.0", f"--results={results.folder}", *words]
        monkeypatch.setattr(sys, "argv", ["make_grid", f"--cases={CASE}", *words])
        return main()

    how = {"env": "conda-2.13.0", "torch": "2.13.0", "judge": JUDGE_VERSION}
    for cells, finished in (
        (both(CASE), False),
        (both(OTHER), True),
        (both(CASE, "inconclusive"), True),
    ):
        results.run(cells, finished=finished, **how).rename(results.folder / "run-5.jsonl")
        assert make(f"--into={published}") == 125 and covered.exists()
    new = results.run(both(CASE), **how)
    with pytest.raises(SystemExit):
        make()
    assert make(f"--into={published}") == 0
    assert set(published.iterdir()) == {*kept, published / f"{new.name}.gz"}
    assert store.read_run(published / new.name) == store.read_run(new)
