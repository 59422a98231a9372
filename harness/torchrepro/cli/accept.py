"""`torchrepro accept`: a run's failures as the user's own expectations."""

import argparse
from pathlib import Path

from torchrepro.cli import options
from torchrepro.model import text
from torchrepro.model.cells.cell_ids import Selector
from torchrepro.model.errors import Exit
from torchrepro.services import catalog
from torchrepro.services.history import store
from torchrepro.shared.messages.outcomes import Outcome


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=options.RUN_HELP)
    options.add_results(parser)
    parser.add_argument(
        "--expectations",
        "--out",
        type=Path,
        default=Path(catalog.EXPECTATIONS),
        metavar="FILE",
        help=f"the file to add to (default: {catalog.EXPECTATIONS}, which runs from here read)",
    )


def main(arguments: argparse.Namespace) -> int:
    run, path = store.find_run(arguments.run, arguments.results), arguments.expectations
    entries = catalog.accept(run, path)
    for entry in entries:
        variant = Selector(entry.case, *entry.variant or ())
        print(text.printable(f"{variant} in {', '.join(entry.modes or ())}: {entry.signature}"))
    if entries:
        print(text.printable(f"{text.counted(len(entries), 'expectation')} added to {path}"))
    else:
        print("No new failure to accept.")
    if unsure := sum(cell.outcome is Outcome.INCONCLUSIVE for cell in run.cells):
        print(f"{text.counted(unsure, 'inconclusive cell')} cannot be accepted: mend the case.")
    return Exit.OK
