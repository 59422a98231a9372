import platform

import pytest
import torch

from torchrepro.worker.backend import probe

OLD_TORCH = "CPU capability usage: AVX2"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it is about AVX")
def test_an_old_torch_and_a_new_one_name_one_processor_alike(monkeypatch):
    assert probe._vector_instructions(OLD_TORCH) == torch.backends.cpu.get_cpu_capability()
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    assert probe._vector_instructions(OLD_TORCH) == "AVX2"
