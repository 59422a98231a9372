"""Python imports this at its start, in every process of a watched program: it is on PYTHONPATH.

It then steps aside for the interpreter's own `sitecustomize`, if there is one.
"""

import importlib
import importlib.util
import os
import runpy
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]

if sys.version_info >= (3, 9):  # noqa: UP036
    runpy.run_path(os.path.join(os.path.dirname(_HERE), "boot.py"))["load_package"]()
    _entry = os.environ.get("TORCHREPRO_ENTRY", "watched")
    importlib.import_module(f"torchrepro.worker.process.{_entry}").main()

_ours = sys.modules.pop("sitecustomize")
if importlib.util.find_spec("sitecustomize") is None:
    sys.modules["sitecustomize"] = _ours
else:
    importlib.import_module("sitecustomize")
