"""A child that fuzzes: it takes tasks until one of them leaves it unfit for more."""

from __future__ import annotations

import warnings

import torch

from torchrepro.shared.messages.case_info import VariantInfo
from torchrepro.shared.messages.fuzzing import (
    FuzzTask,
    Harvested,
    HarvestTask,
    InvestigateTask,
    OperatorsTask,
    RecordTask,
    RoundTask,
)
from torchrepro.shared.messages.tasks import Tidied
from torchrepro.worker.cases import exceptions
from torchrepro.worker.fuzz import harvest, investigation, rounds, starts
from torchrepro.worker.process.channel import Channel


def serve(channel: Channel, task: FuzzTask) -> None:
    warnings.simplefilter("ignore")
    while True:
        try:
            _answer(channel, task)
        except BaseException as error:
            channel.send(exceptions.describe(error, getattr(task, "path", rounds.__file__)))
        if isinstance(task, InvestigateTask) or exceptions.gpu_fault():
            return
        channel.send(Tidied())
        task = channel.receive()


def _answer(channel: Channel, task: FuzzTask) -> None:
    if isinstance(task, RoundTask):
        torch.set_num_threads(VariantInfo().threads)  # As in the case that confirms it.
        rounds.play(task, channel.send)
    elif isinstance(task, InvestigateTask):
        investigation.investigate(task, channel.send)
    elif isinstance(task, HarvestTask):
        torch.set_num_threads(1)
        channel.send(Harvested(tuple(harvest.from_torch(task.folder, task.wanted))))
    elif isinstance(task, RecordTask):
        harvest.from_case(task)
        channel.send(Harvested())
    elif isinstance(task, OperatorsTask):
        channel.send(starts.operators(task))
