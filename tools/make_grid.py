"""Make the published grid of results. Run it again to go on where it stopped.

It runs each stack into results/grid. Once all are whole, it packs them into results/published,
retires the runs that they supersede, and rewrites all that is derived from the published runs.

python tools/make_grid.py          # each minor release of torch, on this CPU
python tools/make_grid.py --gpu    # this torch with its own cuDNN and the system's, on this GPU
"""

from __future__ import annotations

import argparse
import gzip
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchrepro.model.advisories.records import Versions, hardware_of
from torchrepro.model.cells.records import Run
from torchrepro.model.errors import Exit, UserError
from torchrepro.model.versions import in_range
from torchrepro.services import catalog
from torchrepro.services.history import store
from torchrepro.shared.messages.outcomes import JUDGE_VERSION, Outcome

ROOT = Path(__file__).resolve().parent.parent
PUBLISHED = ROOT / "results" / "published"
# A wheel stands in where conda-forge has no build.
CPU = """torch-2.16.0 torch-2.15.0 torch-2.14.1 conda-2.13.0 conda-2.12.1 torch-2.11.0 conda-2.10.0
    conda-2.9.1 conda-2.8.0 conda-2.7.1 conda-2.6.0 conda-2.5.1 conda-2.4.1 conda-2.3.1 torch-2.2.2
    conda-2.1.2 conda-2.0.0 conda-1.13.1""".split()  # noqa: SIM905
OWN = "current"
"""It is run with no `--env`, so that it can go on from a plain `pytest -n auto`."""
GPU = [OWN, "system-cudnn"]


def make(name: str, folder: Path, options: Sequence[str]) -> int:
    """Compile cells start with torch 2.4."""
    if name in GPU:
        own = ["--require-cuda"]
    else:
        can_compile = in_range(name.partition("-")[2], ">=2.4")
        own = ["--no-timing", "--mode=cpu" if can_compile else "--mode=cpu-native,cpu-onednn"]
    stack = [] if name == OWN else [f"--env={name}"]
    command = [sys.executable, "-m", "torchrepro", "run", "--resume", "--all", *stack]
    return subprocess.call([*command, f"--results={folder}", *own, *options])


def newest(name: str, folder: Path) -> Path | None:
    headers = {path: store.read_header(path) for path in store.among(folder.glob("*")).values()}
    wanted = (name, JUDGE_VERSION)
    own = [p for p, h in headers.items() if h and (h.environment or OWN, h.judge) == wanted]
    return max(own, default=None)


def shortfall(run: Run | None, cases: set[str]) -> str | None:
    if run is None or not run.finished:
        return "it has no finished run under this judge"
    if lacking := cases - {cell.case for cell in run.cells}:
        return f"it lacks {len(lacking)} cases, such as {min(lacking)}"
    unsure = [cell.label for cell in run.cells if cell.outcome is Outcome.INCONCLUSIVE]
    return f"{len(unsure)} cells could not be set up, such as {unsure[0]}" if unsure else None


def measured(run: Run) -> set[object]:
    """A run beside a kernel package, or on other hardware, tells what the grid does not."""
    stack, ran = run.header.stack, (each for each in run.cells if each.outcome.ran)
    cells = {(c.id, hardware_of(stack, c.device), Versions.of(stack, c.mode)) for c in ran}
    return {*cells, *stack.packages.items()}


def superseded(published: Path, grid: Sequence[Run], is_whole: bool) -> Iterator[Path]:
    """A whole grid takes the place of its device's last one, and of any run by another judge."""
    ids, has_gpu = {each.header.id for each in grid}, bool(grid[0].header.stack.gpu)
    covered = list(map(measured, grid))
    for path in [*published.glob("*.gz"), *published.with_name("partial").glob("*.gz")]:
        old = store.read_run(path)
        is_replaced = path.parent == published or old.header.judge != JUDGE_VERSION
        is_replaced &= is_whole and bool(old.header.stack.gpu) == has_gpu
        if old.header.id not in ids and (is_replaced or any(map(measured(old).issubset, covered))):
            yield path


def publish(paths: Sequence[Path], published: Path, is_whole: bool) -> None:
    """The new runs are stored before any old one goes."""
    published.mkdir(parents=True, exist_ok=True)
    for path in paths:
        (published / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
    for path in list(superseded(published, list(map(store.read_run, paths)), is_whole)):
        path.unlink()
        print(f"retired {path.name}")


def derive(timed: Path | None) -> None:
    steps = [["derive_advisories.py"], ["derive_triggers.py"]]
    for script, *words in steps + ([["derive_durations.py", str(timed)]] if timed else []):
        subprocess.run([sys.executable, ROOT / "tools" / script, *words], check=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other options, such as -n 4, go to `torchrepro run`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--gpu", action="store_true", help="the GPU's stacks, in place of the CPU's")
    add("--only", metavar="ENV,ENV", help="only these of the stacks")
    add("--cases", metavar="NAME,NAME", help="only these cases, as a trial; needs --into")
    add("--results", type=Path, default=ROOT / "results" / "grid", help="where the runs are made")
    add("--into", type=Path, default=PUBLISHED, help="publish there, and derive nothing")
    add("--no-run", action="store_true", help="publish runs that were made on another machine")
    add("--no-publish", action="store_true", help="only make the runs")
    given, options = parser.parse_known_args()
    grid, is_real = GPU if given.gpu else CPU, given.into.resolve() == PUBLISHED
    names = given.only.split(",") if given.only else grid
    cases = given.cases.split(",") if given.cases else []
    if strangers := [each for each in names if each not in grid]:
        parser.error(f"the grid lacks {', '.join(strangers)}; it has {', '.join(grid)}")
    if cases and is_real and not given.no_publish:
        parser.error("a trial of some cases is never published; give --into or --no-publish")

    for name in [] if given.no_run else names:
        print(f"== {name}", flush=True)
        if make(name, given.results, [*cases, *options]) == Exit.INTERRUPTED:
            return Exit.INTERRUPTED
    paths = {name: newest(name, given.results) for name in names}
    wanted = set(cases or catalog.bundled())
    gaps = {name: shortfall(path and store.read_run(path), wanted) for name, path in paths.items()}
    if any(gaps.values()):
        print(*(f"{name}: {why}" for name, why in gaps.items() if why), sep="\n")
        print("Nothing was published. Run this again to go on.")
        return Exit.UNKNOWN
    if not given.no_publish:
        publish(list(filter(None, paths.values())), given.into, is_whole=not given.only)
        if is_real:
            derive(paths.get(OWN))
    return Exit.OK


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(str(error))
