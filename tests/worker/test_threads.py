import os

import pytest

from support import step_case

CROWDED = """
from torchrepro.worker.backend import threads
team = threads.Team()
team.review()
make.note(torch.get_num_threads())
for thread in os.listdir("/proc/self/task"):
    os.sched_setaffinity(int(thread), [min(os.sched_getaffinity(0))])
large = torch.ones(1 << 20)
for _ in range(5000):
    team.review()
    if torch.get_num_threads() == 1:
        break
    large.sin()
make.note(torch.get_num_threads())
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_team_that_must_share_one_core_falls_back_to_one_thread(project):
    project.case(step_case("pass", set_up=CROWDED, options="reference=None"))
    project.cli("run", ".", "--no-timing", "--mode=cpu-native")
    before, after, *_ = project.runs()[-1].cells[0].notes
    assert int(before) > int(after) == 1
