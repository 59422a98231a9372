"""The worker's entry point: `python boot.py MODULE [ARG...]` calls `process.MODULE.main`.

It is run by path and loads only this package. Putting the harness's site-packages on
`sys.path` would swap the torch under test for the harness's own.
"""

import importlib
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.realpath(__file__))


def load_package() -> None:
    spec = importlib.util.spec_from_file_location(
        "torchrepro", os.path.join(os.path.dirname(_HERE), "__init__.py")
    )
    assert spec and spec.loader
    package = sys.modules["torchrepro"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


def boot() -> None:
    if sys.version_info < (3, 9):  # noqa: UP036
        sys.exit("torchrepro needs Python 3.9 or newer in the interpreter under test")
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != _HERE]
    load_package()
    importlib.import_module("torchrepro.worker.process." + sys.argv[1]).main(*sys.argv[2:])


if __name__ == "__main__":
    boot()
