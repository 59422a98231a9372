"""Following one program on two stacks, call by call. docs/upgrade-gate.md has the method."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torchrepro.shared.codec import decode
from torchrepro.shared.logs.lockstep_log import LockstepPlan
from torchrepro.worker.observers.following.calls import Following
from torchrepro.worker.watch.watch import Watch


def observer(watch: Watch, options: Mapping[str, Any]) -> Following:
    return Following(watch, decode(LockstepPlan, options))
