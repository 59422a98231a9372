"""What a nightly is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchrepro.model.changes.nights import JobReport
from torchrepro.model.environments import name_of
from torchrepro.model.errors import UserError
from torchrepro.services import environments
from torchrepro.services.execution.runner import Settings
from torchrepro.services.history import store
from torchrepro.shared.messages.stacks import Stack


@dataclass(frozen=True)
class FuzzBudget:
    seconds: float
    seed: int
    """The night's jobs share it, so that they try the same calls."""
    modes: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    workers: int | None = None


@dataclass(frozen=True)
class NightPlan:
    """The same for every job. It is pickled to a cluster's nodes."""

    results: Path
    cases: tuple[str, ...] = ()
    run_options: tuple[str, ...] = ()
    """Passed to `torchrepro run` as they are."""
    settings: Settings = field(default_factory=Settings)
    """What those options say of a cell, for the reruns."""
    require_cuda: bool = False
    reruns: int = 3
    bisects: int = 3
    fuzz: FuzzBudget | None = None

    def words(self) -> list[str]:
        cuda = ["--require-cuda"] if self.require_cuda else []
        return [f"--results={self.results}", *cuda, *self.run_options, *self.cases]


def listed(named: Sequence[str]) -> list[str]:
    """Those named, else the project's own, else this interpreter.

    A file that does not parse stays on the list, to be shown as an environment that did not build.
    """
    own = [path.stem for path in sorted(Path("environments").glob("[!.]*.toml"))]
    found = list(dict.fromkeys(named)) or own or ["current"]
    for each in named:
        if not Path(each).is_file() and each not in environments.listed():
            environments.find(each)  # A misspelt name is bad usage.
    names = list(map(name_of, found))
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"two environments are named {twice[0]}; rename one of the files")
    return found


def new_report(environment: str, place: str) -> JobReport:
    """The job's run takes the same id, so that the two find each other even after a kill."""
    header = store.new_header(Stack(torch="unknown"))
    return JobReport(header.id, header.started, name_of(environment), place, run=header.id)
