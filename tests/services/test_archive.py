"""Reading a folder of runs as summaries."""

import json
import shutil

from dashboard_support import Results, both, failing, timed
from support import SAMPLES
from torchrepro.model.cells.records import Absence, by_id
from torchrepro.model.changes.transitions import Behaviour
from torchrepro.services.history import archive, store, summaries


def test_a_summary_agrees_with_the_whole_run_in_any_order_of_keys(tmp_path):
    results = Results(tmp_path)
    tricky = failing("text", signature='", "errors": [], "timing": null, "duration_s": 1, "x": "')
    results.run(timed(0.25, threads=2, source_hash="abc"), tricky, both("text"))
    for sample in SAMPLES.rglob("*.jsonl"):
        shutil.copy(sample, results.folder)
    for path in results.folder.iterdir():
        packed, cells = summaries.pack(path), by_id(store.read_run(path).cells)
        summary = summaries.unpack(path, packed)
        assert dict(zip(summary.layout.ids, summary.behaviours, strict=True)) == {
            name: Behaviour.of(cell, judge=1)
            for name, cell in cells.items()
            if cell.absence is not Absence.NO_GPU
        }
        records = map(json.loads, path.read_text().splitlines())
        lines = [json.dumps(each, sort_keys=True, separators=(",", ":")) for each in records]
        path.write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
        assert summaries.pack(path) == packed


def test_many_files_are_read_by_several_processes(tmp_path):
    results = Results(tmp_path)
    for _ in range(210):
        results.run(both())
    (results.folder / "bad.jsonl").write_text("?")
    found = archive.read([results.folder])
    assert (len(found.runs), [each.path.name for each in found.damaged]) == (210, ["bad.jsonl"])
