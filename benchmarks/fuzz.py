"""How fast `torchrepro fuzz` is, and what it finds.

python benchmarks/fuzz.py speed    calls a minute, from one run over all operators
python benchmarks/fuzz.py bundled  the bundled faults that such a run finds again, and its speed
python benchmarks/fuzz.py spoilt   how many of 20 spoilt kernels it finds
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from fuzz_spoilt import KERNELS

from torchrepro.model.cells.modes import MODES
from torchrepro.services.execution.runner import Job, Runner, Settings
from torchrepro.services.interpreter import Interpreter
from torchrepro.shared.messages.outcomes import Outcome

SECONDS = {"speed": 60, "bundled": 600, "spoilt": 120}


def fuzz(arguments: argparse.Namespace, out: Path, *more: str) -> dict[str, Any]:
    words = [
        f"--seconds={arguments.seconds or SECONDS[arguments.part]}",
        f"--seed={arguments.seed}",
    ]
    words += [f"--mode={arguments.device}", f"-n={arguments.n}", f"--out={out}", "--json", *more]
    done = subprocess.run(
        [sys.executable, "-m", "torchrepro", "fuzz", *words], stdout=subprocess.PIPE
    )
    if done.returncode not in (0, 1, 130):
        sys.exit(done.returncode)
    out.mkdir(parents=True, exist_ok=True)
    (out / "fuzz.json").write_bytes(done.stdout)
    found: dict[str, Any] = json.loads(done.stdout)
    print(
        f"{found['calls']:,} calls of {found['operators']} operators in {found['seconds']:g} s "
        f"with -n {arguments.n}: {60 * found['calls'] / found['seconds']:,.0f} a minute, "
        f"{found['checked'] / max(found['calls'], 1):.0%} of them checked"
    )
    return found


def bundled(arguments: argparse.Namespace, out: Path) -> None:
    findings = fuzz(arguments, out)["findings"]
    for each in findings:
        what = f"{each['operator']} {each['symptom']}: {each['trigger']}"
        print(f"  {each['advisory'] or 'new':40}{what}")
    again = {each["advisory"] for each in findings} - {None}
    print(f"{len(again)} bundled faults found again, among {len(findings)} findings")


def spoilt(arguments: argparse.Namespace, out: Path) -> None:
    """A kernel counts if a finding's case fails with it alone spoilt, and passes with it sound."""
    with tempfile.TemporaryDirectory() as folder:
        python = spoilt_python(Path(folder), arguments.device)
        chosen = [] if arguments.blind else [f"--op={each.operator}" for each in KERNELS]
        findings = fuzz(arguments, out, f"--python={python}", *chosen)["findings"]
    with Runner(settings=Settings(timed=False)) as runner:
        planted = [each for each in findings if _outcome(runner, each) is Outcome.PASS]
    count = 0
    for kernel in KERNELS:
        with tempfile.TemporaryDirectory() as folder:
            python = spoilt_python(Path(folder), arguments.device, (kernel.kernel,))
            with Runner(Interpreter(str(python)), Settings(timed=False)) as runner:
                own = next((each for each in planted if _outcome(runner, each).failed), None)
        count += own is not None
        shown = f"{own['operator']}: {own['trigger']}" if own else "MISSED"
        print(f"  {kernel.kernel:22}{kernel.words:32}{shown}", flush=True)
    print(f"{count} of {len(KERNELS)} spoilt kernels found, in {len(planted)} findings")


def spoilt_python(folder: Path, device: str, chosen: tuple[str, ...] = ()) -> Path:
    """An interpreter whose kernels are spoilt as it starts."""
    sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
    import spoiling

    code = f"import fuzz_spoilt\nfuzz_spoilt.spoil({device!r}, {chosen!r})"
    return spoiling.python_that_runs(code, folder, Path(__file__).parent.absolute())


def _outcome(runner: Runner, finding: dict[str, Any]) -> Outcome:
    path = Path(finding["case"]).absolute()
    (case,) = runner.cases(path)
    return runner.run(Job(case, case.variants[0], MODES[finding["mode"]])).outcome


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=SECONDS)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-n", default="1", help="workers, or auto")
    parser.add_argument("--out", type=Path, help="keep the findings, and the run's JSON, here")
    parser.add_argument(
        "--blind", action="store_true", help="spoilt: fuzz all operators, not those 20"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as spare:
        part = {"speed": fuzz, "bundled": bundled, "spoilt": spoilt}[arguments.part]
        part(arguments, arguments.out or Path(spare))


if __name__ == "__main__":
    main()
