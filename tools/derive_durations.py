"""Rewrite cases/durations.json, by which a run orders its cells and tells the time left.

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
    # Making a CUDA context is mostly waiting for the driver, and falls on any cell.
    seconds = {
        cell.label: round((cell.duration_s or 0) - cell.phases_s.get(Phase.CONTEXT.value, 0), 1)
        for cell in store.read_run(Path(sys.argv[1])).cells
    }
    long = {label: each for label, each in sorted(seconds.items()) if each > LONG_CELL_S}
    (catalog.shipped("cases") / "durations.json").write_text(json.dumps(long, indent=0) + "\n")


if __name__ == "__main__":
    main()
