"""The process that does a watched program's deferred work, once that program has ended."""

from __future__ import annotations

import traceback

import torch

from torchrepro.shared.logs import check_log
from torchrepro.shared.messages import wire


def main(*paths: str) -> None:
    """A job's log is made before it starts, so that one which crashes is not tried again."""
    for path in paths:
        with open(path + check_log.JOB_LOG, "ab", buffering=0) as log:
            try:
                for entry in torch.load(path, weights_only=False).entries(path):
                    log.write(wire.dumps(entry))
            except Exception:  # The finding stands as the program's process wrote it.
                traceback.print_exc()
