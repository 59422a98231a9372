"""Which distribution has installed a file. It needs no torch."""

from __future__ import annotations

import functools
import glob
import os
import sys
from typing import NamedTuple


class Installed(NamedTuple):
    name: str
    version: str
    path: str
    """Of the file, below the folder that it was installed to."""


@functools.cache
def of(file: str) -> Installed | None:
    for root in sorted({os.path.abspath(each) for each in sys.path}, key=len, reverse=True):
        if not file.startswith(root + os.sep):
            continue
        path = file[len(root) + 1 :]
        records = glob.glob(os.path.join(glob.escape(root), "*.dist-info", "RECORD"))
        # Most are named after their package, which saves reading the others.
        for record in sorted(records, key=lambda e: not e[len(root) + 1 :].startswith(path[:3])):
            with open(record, encoding="utf-8", errors="replace") as lines:
                if any(line.startswith(path + ",") for line in lines):
                    folder = os.path.basename(os.path.dirname(record))
                    name, _, version = folder.removesuffix(".dist-info").partition("-")
                    return Installed(name.replace("_", "-"), version, path)
    return None
