"""The observer behind `torchrepro check`: it has each call judged, and writes down the answers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torchrepro.worker.observers.checker.checker import Checker
from torchrepro.worker.observers.checker.compiled.overwrites import OverwriteChecker
from torchrepro.worker.observers.checker.compiled.replays import ReplayChecker
from torchrepro.worker.observers.checker.compiled.sources import SourceChecker
from torchrepro.worker.observers.checker.state.cut_gradients import CutGradients
from torchrepro.worker.observers.checker.state.optimizers import Optimizers
from torchrepro.worker.observers.checker.state.saved_tensors import SavedTensors
from torchrepro.worker.watch.observer import Observer
from torchrepro.worker.watch.watch import Watch


def observer(watch: Watch, options: Mapping[str, Any]) -> list[Observer]:
    checker = Checker(watch, save_tensors=bool(options.get("save_tensors")))
    registry, examiner = checker.shared
    return [
        OverwriteChecker(watch, registry),
        CutGradients(watch, examiner.report_state, checker.agreements),
        SavedTensors(watch, examiner.report_state, checker.overwrites),
        Optimizers(watch, examiner.report_state),
        checker,
        SourceChecker(watch, registry, examiner),
        ReplayChecker(watch, registry, examiner),
    ]
