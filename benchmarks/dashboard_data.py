"""Generated results for the dashboard's benchmark and layout. Nothing here was measured.

python benchmarks/dashboard_data.py DIR [--nights 30] [--stacks 10] [--cases 100]
"""

from __future__ import annotations

import argparse
import json
import random
from datetime import datetime, timedelta, timezone
from pathlib import Path

from torchrepro.model.cells import modes
from torchrepro.model.cells.records import FORMAT, Cell, Header
from torchrepro.shared.codec import encode
from torchrepro.shared.messages.outcomes import Outcome, OutputError
from torchrepro.shared.messages.progress import Timing
from torchrepro.shared.messages.stacks import Stack

FAMILIES = ["conv2d_grouped", "batchnorm_view", "lstm_sequence", "attention_mask", "pool3d"]
ERROR = "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"
SAMPLES = 30


def write_night(folder: Path, night: int, nights: int, stacks: int, cases: int) -> int:
    """Night `nights` is last night. Returns how many cells were written."""
    midnight = datetime.now(timezone.utc).replace(hour=0, minute=0, second=0, microsecond=0)
    cells = [(case, mode) for case in range(cases) for mode in modes.select()]
    for number in range(stacks):
        started = midnight - timedelta(days=nights - night, minutes=-number)
        follows_newest = number == 0
        torch = (
            f"2.{14 - (nights - night) // 60}.0" if follows_newest else f"2.{13 - number // 2}.0"
        )
        gpu = ["Generated GPU A", "Generated GPU B"][number % 2]
        stack = Stack(torch, "3.12.3", cudnn=f"9.{20 - number // 2}.0", gpu=gpu, cpu="Generated")
        name = "newest" if follows_newest else f"torch-{torch}"
        header = Header(f"{started:%Y%m%d-%H%M%S}-{number:06x}", started.isoformat(), stack, name)
        noise = random.Random(night * 1000 + number)
        lines = [{"kind": "run", "format": FORMAT, **encode(header)}]
        lines += [_cell(case, mode, number, nights - night, noise) for case, mode in cells]
        lines.append({"kind": "end", "finished": started.isoformat()})
        (folder / f"{header.id}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    return stacks * len(cells)


_PASS = encode(
    Cell(
        "",
        "reported",
        "",
        Outcome.PASS,
        errors=tuple(OutputError(name, 2e-4, 3.1e-7, 2.4e-6) for name in ("y", "grad_x")),
        precision="float32",
        kernels=("aten::convolution", "aten::convolution_backward"),
        timing=Timing(1.0, 0.05, peak_bytes=5_963_776),
        threads=2,
        duration_s=0.4,
        source_hash="0123456789abcdef",
    )
)


def _cell(case: int, mode: modes.Mode, stack: int, ago: int, noise: random.Random) -> dict:
    name = f"{FAMILIES[case % len(FAMILIES)]}_{case}"
    backend = "cudnn" if mode.cudnn else "native"
    cell = {"kind": "cell", **_PASS, "case": name, "mode": mode.name, "backend": [backend]}
    cell["file"] = f"generated/case_{name}.py"
    fate = (case * 37 + stack // 3 * 11) % 100
    known = fate < 10 or (fate == 10 and ago > case % 40)
    new = stack % 4 == 0 and fate == 11 and ago <= stack
    if mode.cudnn and (known or new or (fate == 12 and stack == 1 and noise.random() < 0.2)):
        failure = {"outcome": "error", "signature": ERROR, "message": ERROR, "errors": []}
        return cell | failure | {"expected": "known" if known else None, "timing": None}
    level = 1e-4 * (1 + case % 17) * (10 if mode.device == "cpu" else 1)
    level *= 1.5 if case % 25 == 3 and mode.cudnn and ago < 2 + stack * 9 + case // 4 else 1
    level *= noise.lognormvariate(0, 0.04) * (1.6 if noise.random() < 0.002 else 1)
    samples = [round(level * (0.94 + 0.12 * noise.random()), 7) for _ in range(SAMPLES)]
    timing = {"median_s": sorted(samples)[SAMPLES // 2], "samples_s": samples}
    return cell | {"timing": _PASS["timing"] | timing, "checked": case % 50 != 7}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for option, default in (("nights", 30), ("stacks", 10), ("cases", 100)):
        parser.add_argument(f"--{option}", type=int, default=default)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    for each in range(1, given.nights + 1):
        write_night(given.folder, each, given.nights, given.stacks, given.cases)
