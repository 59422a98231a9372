"""A child that fuzzes: it takes tasks until one of them leaves it unfit for more."""

from __future__ import annotations

import warnings

import torch

from torchrepro.shared import protocol
from torchrepro.worker.cases import exceptions
from torchrepro.worker.fuzz import harvest, investigation, operators, rounds
from torchrepro.worker.process.channel import Channel


def serve(channel: Channel, task: protocol.FuzzTask) -> None:
    warnings.simplefilter("ignore")
    while True:
        try:
            _answer(channel, task)
        except BaseException as error:
            channel.send(exceptions.describe(error, getattr(task, "path", rounds.__file__)))
        if isinstance(task, protocol.InvestigateTask) or exceptions.gpu_fault():
            return
        channel.send(protocol.Tidied())
        task = channel.receive()


def _answer(channel: Channel, task: protocol.FuzzTask) -> None:
    if isinstance(task, protocol.RoundTask):
        torch.set_num_threads(protocol.VariantInfo().threads)  # As in the case that confirms it.
        rounds.play(task, channel.send)
    elif isinstance(task, protocol.InvestigateTask):
        investigation.investigate(task, channel.send)
    elif isinstance(task, protocol.HarvestTask):
        torch.set_num_threads(1)
        channel.send(protocol.Harvested(tuple(harvest.from_torch(task.folder, task.wanted))))
    elif isinstance(task, protocol.RecordTask):
        harvest.from_case(task)
        channel.send(protocol.Harvested())
    elif isinstance(task, protocol.OperatorsTask):
        channel.send(operators.listing(task))
