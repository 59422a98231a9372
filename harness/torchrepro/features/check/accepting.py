"""`--expectations` and `--accept`: the findings and gaps that are listed, and do not count."""

from dataclasses import replace
from pathlib import Path

from torchrepro.model.programs import accepted_checks
from torchrepro.model.programs.checks import Checked
from torchrepro.model.programs.gates import Gate
from torchrepro.services import catalog, files


class Expectations:
    """It is made before the program runs, so that a bad file costs no run."""

    def __init__(self, path: Path | None, *, accepts: bool = False) -> None:
        self._path, self._accepts = path or Path(catalog.EXPECTATIONS), accepts
        is_needed = self._path.exists() or (path and not accepts)
        self._known = catalog.read_accepted(self._path) if is_needed else accepted_checks.Accepted()
        if accepts:
            with files.explained(self._path, "cannot be written"):
                files.try_writing(self._path.parent)

    def weigh(self, checked: Checked) -> Checked:
        if self._accepts and not checked.ending.interrupted:
            self._known = catalog.accept_check(checked, self._path)
        return accepted_checks.weigh(checked, self._known)

    def weigh_gate(self, gate: Gate) -> Gate:
        new = self.weigh(gate.new)
        return replace(gate, old=accepted_checks.weigh(gate.old, self._known), new=new)
