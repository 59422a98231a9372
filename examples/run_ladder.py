"""Run the suite on each release of a ladder, newest first. Run it again to go on where it stopped.

python examples/run_ladder.py conda-cpu --results results/ladder --mode cpu --no-timing -n 2
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from torchrepro.model.environments import Environment, Source
from torchrepro.model.errors import Exit, UserError
from torchrepro.services import environments
from torchrepro.shared.codec import encode


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to `torchrepro run`.", allow_abbrev=False
    )
    parser.add_argument("ladder", help="a ladder's name or file")
    parser.add_argument("--only", metavar="V,V", help="only these of its versions")
    arguments, options = parser.parse_known_args()
    rungs = {each.name.split()[-1]: each for each in environments.find_ladder(arguments.ladder)}
    chosen = arguments.only.split(",") if arguments.only else list(reversed(rungs))
    if strangers := [each for each in chosen if each not in rungs]:
        parser.error(f"the ladder lacks {', '.join(strangers)}; it has {', '.join(rungs)}")
    statuses = {}
    for version in chosen:
        print(f"== {rungs[version].name}", flush=True)
        statuses[version] = _run(rungs[version], options)
        if statuses[version] == Exit.INTERRUPTED:
            break
    print(*(f"{version}: exit status {int(code)}" for version, code in statuses.items()), sep="\n")
    return max(statuses.values())


def _short_name(rung: Environment) -> str:
    """As in `--env conda-2.5.1`, so that either command continues the other's run."""
    part, version = rung.name.lower().split()
    is_conda = part == "torch" and rung.source is not Source.WHEEL
    return f"{rung.source.value if is_conda else part}-{version}"


def _run(rung: Environment, options: list[str]) -> int:
    """`--env` takes a file, and a rung is none, so the rung is written as one."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, f"{_short_name(rung)}.toml")
        settings = {key: value for key, value in encode(rung).items() if value and key != "name"}
        file.write_text("".join(f"{key} = {json.dumps(each)}\n" for key, each in settings.items()))
        command = [sys.executable, "-m", "torchrepro", "run", "--resume", f"--env={file}"]
        return subprocess.call([*command, *options])


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(str(error))
