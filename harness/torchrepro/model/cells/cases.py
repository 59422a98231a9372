"""How cases are named, and which of their cells run only on request."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from torchrepro.shared.messages.case_info import CaseInfo, VariantInfo

HEAVY_GIB = 8
ON_REQUEST = {
    "heavy": f"over {HEAVY_GIB} GiB or 10 s",
    "faults_gpu": "able to fault the GPU",
}
"""The markers of the cells that run only when asked for, and what each says of a cell."""


def is_heavy(variant: VariantInfo, device: str) -> bool:
    return variant.heavy or variant.heavy_on == device or variant.memory > HEAVY_GIB


def on_request(variant: VariantInfo, device: str) -> tuple[str, ...]:
    """The markers for which a variant's cells on `device` run only when asked for."""
    if device not in variant.devices:
        return ()
    applies = {
        "heavy": is_heavy(variant, device),
        "faults_gpu": variant.faults_gpu and device == "cuda",
    }
    return tuple(marker for marker, is_set in applies.items() if is_set)


def public_file(case: CaseInfo) -> str:
    """Its folder and file name: enough to find it, and safe to publish."""
    return PurePath(*PurePath(case.path).parts[1:][-2:]).as_posix()


def labels(cases: Sequence[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """A distinct label for each (path, name): the name, after as much of its path as it takes."""
    found = {each: each[1] for each in cases}
    for depth in range(1, max((len(PurePath(path).parts) for path, _ in cases), default=0) + 1):
        taken = Counter(found.values())
        for (path, name), label in found.items():
            if taken[label] > 1:
                file = PurePath(path)
                twins = sum(PurePath(p).parent == file.parent and n == name for p, n in found)
                parts = (*file.parts[1:-1], *([file.stem] if twins > 1 else []))
                found[path, name] = "/".join([*parts[-depth:], name])
    return found
