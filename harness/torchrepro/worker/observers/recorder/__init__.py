"""The observer behind `torchrepro capture`: it writes down each distinct call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torchrepro.shared.logs.capture_log import CaptureSettings
from torchrepro.worker.observers.recorder.recorder import Recorder
from torchrepro.worker.watch.observer import Observer
from torchrepro.worker.watch.watch import Watch


def observer(watch: Watch, options: Mapping[str, Any]) -> Observer:
    return Recorder(watch, CaptureSettings(**options)) if watch.is_main else Observer()
