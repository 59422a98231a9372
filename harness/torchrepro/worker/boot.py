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


def keep_bytecode() -> None:
    """Images often hold torch with no bytecode, and forbid writing any beside it. Compiling torch
    anew takes each process ten seconds, so its bytecode goes into torchrepro's own cache."""
    folder, torch = os.environ.get("TORCHREPRO_BYTECODE"), importlib.util.find_spec("torch")
    if not (folder and torch and torch.origin and torch.cached):
        return
    may_write = not sys.dont_write_bytecode and os.access(os.path.dirname(torch.origin), os.W_OK)
    if sys.pycache_prefix == folder or not (may_write or os.path.exists(torch.cached)):
        sys.pycache_prefix, sys.dont_write_bytecode = folder, False
        os.environ["PYTHONPYCACHEPREFIX"] = folder  # Inductor's probes import torch too.


def boot() -> None:
    if sys.version_info < (3, 9):  # noqa: UP036
        sys.exit("torchrepro needs Python 3.9 or newer in the interpreter under test")
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != _HERE]
    keep_bytecode()
    load_package()
    importlib.import_module("torchrepro.worker.process." + sys.argv[1]).main(*sys.argv[2:])


if __name__ == "__main__":
    boot()
