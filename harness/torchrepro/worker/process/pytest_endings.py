"""The pytest plugin that notes how each test of a user's command ends."""

from __future__ import annotations

import os
import sys
from typing import Any

from torchrepro.shared.messages.endings import Ended
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.worker.process.endings import IMPORTED, LONGEST, PLUGINS, ending_of, note


def pytest_configure() -> None:
    """A pytest that a test starts may not be able to import this module."""
    others = [each for each in os.environ.pop(PLUGINS, "").split(",") if each != __name__]
    if any(others):
        os.environ[PLUGINS] = ",".join(others)


def pytest_collection_finish(session: Any) -> None:
    """pytest reads the tests' files and each conftest.py by itself."""
    for module in list(sys.modules.values()):
        if (
            getattr(module, "__dict__", {}).get("__loader__")
            is session.config.pluginmanager.rewrite_hook
        ):
            IMPORTED.add(module.__file__ or "")


def pytest_runtest_logstart(nodeid: str) -> None:
    note(Ended(None, nodeid))


def pytest_collectreport(report: Any) -> None:
    if report.skipped:
        note(Ended(Outcome.SKIP, report.nodeid, _why_skipped(report)))


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed:  # If an exception is behind it, the next hook says more.
        note(Ended(Outcome.ERROR, report.nodeid, report.longreprtext.strip()[-LONGEST:]))
    elif report.skipped:
        note(Ended(Outcome.SKIP, report.nodeid, _why_skipped(report)))
    elif report.when == "call":
        note(Ended(Outcome.PASS, report.nodeid))


def pytest_exception_interact(call: Any, report: Any) -> None:
    error = call.excinfo.value
    kind = type(error).__name__
    if kind in ("CollectError", "ConftestImportFailure"):
        error = error.__cause__ or error
    ended = ending_of(error, report.nodeid)
    if report.when == "collect" or kind == "FixtureLookupError":
        message = f"no fixture {error.argname}" if hasattr(error, "argname") else ended.message
        ended = Ended(Outcome.INCONCLUSIVE, ended.test, message, ended.frames)
    note(ended)


def _why_skipped(report: Any) -> str:
    if hasattr(report, "wasxfail"):
        return "it failed as its xfail mark expects; give pytest --runxfail to follow it"
    return str(report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr)
