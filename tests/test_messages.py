"""The messages between the runner and the worker."""

import dataclasses

import pytest

from torchrepro.model.cells.modes import MODES
from torchrepro.shared.calls import description
from torchrepro.shared.messages import wire
from torchrepro.shared.messages.tasks import CellTask


def test_a_message_arrives_as_it_was_sent():
    task = CellTask("a.py", "conv", "tiny", MODES["cpu-native"], "ref", {"size": [1, 2]})
    assert wire.loads(wire.dumps(task)) == task


@pytest.mark.parametrize(
    "line", [b"noise", b"[1]", b'{"type": "Nothing"}', b'{"type": "Exited", "status": "0"}']
)
def test_anything_else_is_refused(line):
    with pytest.raises(ValueError):
        wire.loads(line)


def test_python_3_9_can_evaluate_every_field_that_a_worker_decodes():
    described = [each for each in vars(description).values() if each is not description.Traits]
    kinds = [*wire.MESSAGES.values(), *described]
    fields = [
        f for each in filter(dataclasses.is_dataclass, kinds) for f in dataclasses.fields(each)
    ]
    assert fields and not [each.name for each in fields if "|" in each.type]
