"""The options of a run: `--NAME` in `torchrepro run`, and `--repro-NAME` under pytest."""

from typing import Any, NamedTuple


class RunOption(NamedTuple):
    """A tuple, since this module loads with every pytest run and dataclasses are slow to make."""

    help: str
    metavar: str | None = None
    """None for a switch."""
    kind: type = str
    repeats: bool = False
    shapes_cell: bool = False
    """Whether the command that runs one cell again must repeat it."""

    def keywords(self) -> dict[str, Any]:
        """For argparse's `add_argument`."""
        if self.metavar is None:
            return {"help": self.help, "action": "store_true"}
        keywords = {"help": self.help, "metavar": self.metavar, "type": self.kind}
        return {**keywords, "action": "append", "default": []} if self.repeats else keywords


RUN_OPTIONS = {
    "mode": RunOption(
        "a mode, cpu or cuda for that device's default modes, or compile for both compile modes; "
        "repeats",
        "MODE",
        repeats=True,
    ),
    "python": RunOption("the interpreter to test; it needs only torch", "PATH", shapes_cell=True),
    "env": RunOption(
        "the environment to test, by name or file; built on demand", "NAME", shapes_cell=True
    ),
    "results": RunOption("the folder of runs (default: results)", "DIR"),
    "expectations": RunOption("more known failures; repeats", "FILE", repeats=True),
    "seed": RunOption("the seed of every input (default: 0)", "N", int, shapes_cell=True),
    "data": RunOption("a folder of real data, for cases that can read it", "DIR", shapes_cell=True),
    "timeout": RunOption(
        "the limit for a cell's set-up, and for its step", "S", float, shapes_cell=True
    ),
    "max-memory": RunOption("the most host memory that a cell may hold", "GIB", float),
    "strict": RunOption(
        "ignore expectations and advisories: any failure exits 1", shapes_cell=True
    ),
    "all": RunOption("also run heavy cells, and those that can fault the GPU"),
    "no-timing": RunOption("check values only"),
    "fresh": RunOption("run each cell in a new interpreter", shapes_cell=True),
    "isolate": RunOption("give every cell a process of its own"),
    "share": RunOption("let your own cases share processes, as bundled ones do"),
    "resume": RunOption("continue this stack's newest run: run only the cells that it lacks"),
    "require-cuda": RunOption("stop if there is no usable GPU"),
}


def words(flag: str, value: object) -> list[str]:
    """An option's parsed value as words of a command line."""
    if isinstance(value, list):
        return [f"{flag}={each}" for each in value]
    if value is None or value is False:
        return []
    return [flag] if value is True else [f"{flag}={value}"]
