"""Finding environment files: the user's own `environments/` first, then the shipped ones."""

import dataclasses
import os
from pathlib import Path

from torchrepro.model import environments
from torchrepro.model.environments import Environment
from torchrepro.model.errors import UserError
from torchrepro.services import catalog
from torchrepro.services.files import read_toml
from torchrepro.shared.suggestions import unknown


def listed(subfolder: str = "") -> dict[str, Path]:
    folders = (catalog.shipped("environments"), Path("environments"))
    found = {path.stem: path for each in folders for path in (each / subfolder).glob("*.toml")}
    return dict(sorted(found.items()))


def find(name: str) -> Environment:
    """By file, by name, or by a shorthand such as `conda-2.5`."""
    environment = _find(name, "") or environments.shorthand(name)
    if environment is None:
        raise UserError(unknown("environment", name, listed()))
    if environment.ladder:
        raise UserError(f"{name} is a ladder, not one environment; it goes with bisect --ladder")
    return environment


def find_ladder(name: str) -> list[Environment]:
    environment = _find(name, "ladders")
    if environment is None:
        raise UserError(unknown("ladder", name, listed("ladders")))
    if not environment.ladder:
        raise UserError(f"{name}: a ladder needs a [ladder] table that lists its versions")
    return environment.rungs()


def read(path: Path) -> Environment:
    """Paths in the file are taken from the file's own folder."""
    environment = environments.parse(read_toml(path), path.stem, str(path))

    def placed(given: str | None) -> str | None:
        return given and os.path.abspath(path.parent / os.path.expanduser(given))

    program = environment.interpreter
    is_path = program and ("/" in program or (path.parent / program).exists())
    return dataclasses.replace(
        environment,
        interpreter=placed(program) if is_path else program,
        wheelhouse=placed(environment.wheelhouse),
        cudnn_folder=placed(environment.cudnn_folder),
    )


def _find(name: str, subfolder: str) -> Environment | None:
    path = Path(name) if name.endswith(".toml") or os.sep in name else listed(subfolder).get(name)
    return read(path) if path else None
