"""https://github.com/pytorch/pytorch/issues/195327

Inductor does not write back what a while_loop's condition does to a captured tensor that was
updated before the loop.
"""

import sys

import torch


def simulate(x, clock):
    clock.add_(1)

    def more(i, x):
        clock.add_(1)
        return i < 2

    _, x = torch.while_loop(
        more, lambda i, x: (i + 1, x * 0.9), (torch.zeros((), dtype=torch.int64), x)
    )
    return x, clock.clone()


def run(step):
    x, clock = torch.ones(4), torch.zeros(4)
    with torch.no_grad():
        for _ in range(2):
            x, now = step(x, clock)
    return now


now = run(torch.compile(simulate, fullgraph=True))

if "--truth" in sys.argv:
    print("SOUND" if torch.equal(now, torch.full((4,), 8.0)) else "FAULT")
else:
    print(now.tolist())
