"""Keeping a program that forks from hanging because it is checked."""

from __future__ import annotations

import ctypes
import os

import torch

_PAUSE_SOFT = 1


def make_safe() -> None:
    """GNU OpenMP hangs in a child once its parent has used threads, as a reference may have."""
    library = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "omp_pause_resource_all"):
        return

    def end_threads() -> None:
        count = library.omp_get_max_threads()
        library.omp_pause_resource_all(_PAUSE_SOFT)
        library.omp_set_num_threads(count)

    os.register_at_fork(before=end_threads)
