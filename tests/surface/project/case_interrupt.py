import time
from pathlib import Path

from torchrepro import case


@case(reference=None)
def waits(make):
    def step():
        Path("started").touch()
        time.sleep(60)

    return step
