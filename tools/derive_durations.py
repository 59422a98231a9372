"""Rewrite cases/durations.json, by which a run orders its cells and tells the time left.

Only the case files that it lists keep their verdicts from run to run.

python tools/derive_durations.py RUN.jsonl    # a timed run with cold caches
"""

import json
import sys
from pathlib import Path

from torchrepro.model.running.scheduling import LONG_CELL_S
from torchrepro.services import catalog
from torchrepro.services.history import store
from torchrepro.shared.messages.progress import Phase


def main() -> None:
    files: dict[str, dict[str, float]] = {}
    for cell in sorted(store.read_run(Path(sys.argv[1])).cells, key=lambda each: each.label):
        long = files.setdefault(cell.source_hash or "", {})
        # Making a CUDA context is mostly waiting for the driver, and falls on any cell.
        seconds = round((cell.duration_s or 0) - cell.phases_s.get(Phase.CONTEXT.value, 0), 1)
        if seconds > LONG_CELL_S:
            long[cell.label] = seconds
    (catalog.shipped("cases") / "durations.json").write_text(json.dumps(files, indent=0) + "\n")


if __name__ == "__main__":
    main()
