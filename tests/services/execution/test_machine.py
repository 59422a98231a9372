import pytest
import torch

from support import cell
from torchrepro.model.cells.modes import MODES
from torchrepro.model.summaries import closing
from torchrepro.services.execution import turns
from torchrepro.services.execution.machine import Machine
from torchrepro.shared.messages.case_info import VariantInfo
from torchrepro.worker.backend import probe


@pytest.mark.parametrize(
    ("membership", "limits", "least"),
    [
        ("0::/slurm/job/step", {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": 8}, 8),
        ("0::/a/b", {"a/b/memory.max": 4, "a/memory.max": 8, "other/memory.max": 1}, 4),
        ("0::/", {"memory.max": 6}, 6),
        ("4:cpu:/x\n3:memory:/a/b\n0::/", {"memory/a/memory.limit_in_bytes": 5}, 5),
        ("3:memory:/docker/unseen", {"memory/memory.limit_in_bytes": 7}, 7),
        ("0::/a", {"a/memory.max": "max"}, None),
    ],
)
def test_the_memory_limit_is_the_least_of_the_cgroups_above(tmp_path, membership, limits, least):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert turns.cgroup_limit(tmp_path) == least


def test_a_rocm_build_runs_the_cpu_modes_and_refuses_the_others(monkeypatch):
    """Such a build is known by this version alone, before any device is touched."""
    monkeypatch.setattr(torch.version, "hip", "6.2.4")
    machine = Machine(**vars(probe.probe(smoke_test=False)), host=turns.host())
    assert (machine.gpus, machine.stack.cudnn) == ((), None)
    assert "ROCm 6.2.4" in machine.refusal_of_cuda(by_name=True)
    assert machine.refusal_of_cuda(by_name=False) is None
    assert machine.obstacle(VariantInfo(), MODES["cpu-native"]) is None
    skip = machine.obstacle(VariantInfo(), MODES["cuda-native"])
    skipped = cell(outcome="skip", message=skip.message, absence=skip.absence)
    assert "ROCm 6.2.4" in closing.lines(machine.stack, [cell(), skipped])[-1]
