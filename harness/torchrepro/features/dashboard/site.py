"""Building the site."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from torchrepro.features.dashboard.history import overview
from torchrepro.features.dashboard.history.overview import Overview
from torchrepro.features.dashboard.publishing import output, pages
from torchrepro.features.dashboard.publishing.pages import SiteOptions
from torchrepro.features.dashboard.topics import case_pages, content
from torchrepro.features.dashboard.topics import results as newest_results
from torchrepro.features.dashboard.topics.results import Library
from torchrepro.model.errors import UserError
from torchrepro.services import advisory_files
from torchrepro.services.history import archive


def build(
    results: Sequence[Path],
    out: Path,
    options: SiteOptions | None = None,
    cases: Sequence[str] = (),
) -> Overview:
    """`cases` names the user's own case files, whose source the site may then show."""
    library = Library(cases)
    for folder in results:
        if not folder.is_dir():
            raise UserError(f"{folder}: no such results folder")
    with output.claimed(out):
        found = archive.read(results)
        while True:
            whole = overview.assemble(found, library.bundled)
            newest, damaged = newest_results.read(whole)
            if not damaged:
                break
            paths = {each.path for each in damaged}
            runs = [run for run in found.runs if run.path not in paths]
            found = dataclasses.replace(found, runs=runs, damaged=[*found.damaged, *damaged])
        if not whole.stacks:
            causes = "".join(f"\n  {each.path}: {each.cause}" for each in whole.damaged)
            raise UserError(f"{', '.join(map(str, results))}: holds no readable run{causes}")
        by_name = case_pages.gather(whole, newest, library)
        said = content.assemble(whole, by_name, advisory_files.bundled())
        output.write(out, pages.render(said, options or SiteOptions()))
    return whole
