"""One child's life: take a task from the runner, do it, say so, and perhaps take another."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import os
import resource
import signal
import sys
import threading

import torch

from torchrepro.shared.messages.fuzzing import FuzzTask
from torchrepro.shared.messages.outcomes import Outcome, Result
from torchrepro.shared.messages.progress import Phase
from torchrepro.shared.messages.tasks import (
    CellTask,
    Done,
    FlagsTask,
    ImportTask,
    ListTask,
    ProbeTask,
    Tidied,
)
from torchrepro.worker.backend import flags, memory, probe
from torchrepro.worker.cases import compiling, exceptions, loading, scripts
from torchrepro.worker.process import cell
from torchrepro.worker.process.channel import Channel
from torchrepro.worker.process.imported_files import ImportedFiles
from torchrepro.worker.process.tenancy import Tenancy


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
    if isinstance(task, CellTask):
        pid = os.getpid()  # A fork that spoke on the channel would be ended.
        imported = ImportedFiles(lambda each: channel.send(each) if os.getpid() == pid else None)
        if task.shares:
            _run_cells(channel, task, imported)
            return
    if isinstance(task, FuzzTask):
        from torchrepro.worker.process import fuzzing

        fuzzing.serve(channel, task)
        return
    if not isinstance(task, CellTask):
        try:
            channel.send(_answer(task))
        except BaseException as error:
            channel.send(exceptions.describe(error, getattr(task, "path", "")))
    elif task.mode.compiled and (why := compiling.obstacle()):
        channel.send(Result(Outcome.SKIP, message=why))
    elif task.is_script:
        scripts.run(channel, task)
    else:
        cell.run(channel, task)
    _finish(channel)


def _run_cells(channel: Channel, task: CellTask, imported: ImportedFiles) -> None:
    resident = memory.private_bytes()
    if task.mode.device == "cuda":
        # torch registers kernels as CUDA starts, which must not count as the first cell's doing.
        channel.enter(Phase.CONTEXT)
        with contextlib.suppress(RuntimeError):  # The cell meets the error again, and reports it.
            torch.cuda.init()
    while True:
        tenancy = Tenancy(channel, task)
        cell.run(tenancy, task)
        _finish(channel)
        left = tenancy.tidy(resident)
        channel.send(Tidied(left))
        if left:
            return
        task = channel.receive()
        imported.send()  # This cell may use a module that an earlier one has loaded.


def _finish(channel: Channel) -> None:
    channel.send(Done())
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _answer(task: object) -> object:
    if isinstance(task, ProbeTask):
        return probe.probe(smoke_test=task.smoke_test)
    if isinstance(task, ListTask):
        return loading.listing(task)
    if isinstance(task, FlagsTask):
        return flags.code(task.mode, task.attention)
    assert isinstance(task, ImportTask)
    importlib.import_module(task.module)
    return Done()
