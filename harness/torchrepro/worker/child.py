"""One child's life: take a task from the runner, do it, say that it is done."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import os
import resource
import signal
import sys
import threading

from torchrepro.worker import cell, failures, loading, probe, script, smoke
from torchrepro.worker.channel import Channel


def main(descriptor: str) -> None:
    """In a new interpreter. It exits normally, since a heap bug may only show in teardown."""
    work(int(descriptor))
    if any(not each.daemon for each in threading.enumerate()[1:]):
        os._exit(0)


def work(descriptor: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)  # The runner asks where it hangs.
    channel = Channel(descriptor)
    task = channel.receive()
    if task["do"] == "probe":
        _probe(channel, task["smoke"])
    elif task["do"] == "list":
        _list(channel, task["path"])
    elif task["do"] == "import":
        try:
            importlib.import_module(task["module"])
        except Exception as error:
            channel.tell(**failures.describe(error, ""))
    elif task["do"] == "script":
        script.run(channel, task)
    else:
        cell.run(channel, task)
    channel.tell(done=True)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _probe(channel: Channel, smoke_test: bool) -> None:
    try:
        facts = probe.probe()
        if smoke_test:
            smoke.load_cudnn_parts()
            for device in ("cpu", "cuda") if facts["gpus"] else ("cpu",):
                smoke.convolve(device)
    except Exception as error:
        channel.tell(**failures.describe(error, ""))
    else:
        channel.tell(**facts, cudnn_files=smoke.cudnn_files())


def _list(channel: Channel, path: str) -> None:
    try:
        cases = [loading.describe(name, spec) for name, spec in loading.load(path).items()]
    except BaseException as error:
        channel.tell(**failures.describe(error, path))
    else:
        channel.tell(cases=cases)
