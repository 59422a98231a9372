"""Devices are shared through real file locks. A `Device` is only a name and a size."""

import contextlib
import os
import subprocess
import sys
import threading
from functools import partial
from itertools import combinations, product

import pytest

from support import step_case
from torchrepro.services.execution import turns
from torchrepro.services.execution.turns import Turn
from torchrepro.shared.messages.progress import Room
from torchrepro.shared.messages.stacks import Device

FIRST, SECOND = Device("first", 10, 10), Device("second", 10, 10)


def in_thread(work):
    done = threading.Event()
    threading.Thread(target=lambda: (work(), done.set()), daemon=True).start()
    return done


def reserve_briefly(devices, gib):
    with turns.reserve(devices, gib):
        pass


def test_cells_spread_over_every_device():
    with contextlib.ExitStack() as held:
        chosen = [held.enter_context(turns.reserve([FIRST, SECOND], 2)) for _ in range(4)]
    assert chosen == [FIRST, SECOND, FIRST, SECOND]


def test_a_cell_waits_until_its_memory_is_free():
    with turns.reserve([FIRST], 6):
        assert in_thread(lambda: reserve_briefly([FIRST], 4)).wait(30)
        too_much = in_thread(lambda: reserve_briefly([FIRST], 5))
        assert not too_much.wait(0.3)
    assert too_much.wait(30)


def test_a_turn_alone_waits_for_the_others_and_keeps_newcomers_out():
    working, timed, newcomer = Turn(), Turn(), Turn()
    working.take(FIRST)
    alone = in_thread(lambda: timed.take(FIRST, Room.ALONE))
    assert not alone.wait(0.3)
    working.release()
    assert alone.wait(30)
    working.take(SECOND, Room.ALONE)
    joined = in_thread(lambda: newcomer.take(FIRST))
    assert not joined.wait(0.3)
    timed.release()
    assert joined.wait(30)
    newcomer.release()
    working.release()


def test_turns_alone_go_back_to_back_before_those_who_waited_to_share():
    order, first = [], Turn()

    def visit(alone):
        turn = Turn()
        turn.take(FIRST, Room.ALONE if alone else Room.BESIDE)
        order.append(alone)
        turn.release()

    first.take(FIRST, Room.ALONE)
    visits = []
    for alone in (False, True, False, True):
        visits.append(in_thread(partial(visit, alone)))
        assert not visits[-1].wait(0.2)
    first.release()
    assert all(each.wait(30) for each in visits)
    assert order == [True, True, False, False]


@contextlib.contextmanager
def held(device, *rooms):
    with contextlib.ExitStack() as taken:
        for room in rooms:
            turn = Turn()
            turn.take(device, room)
            taken.callback(turn.release)
        yield


def visit(device, room, threads=1):
    turn = Turn(threads)
    return in_thread(lambda: (turn.take(device, room), turn.release()))


@pytest.mark.parametrize(("there", "coming"), list(product(Room, Room)))
def test_who_waits_for_whom_on_a_gpu(there, coming):
    rooms = {there, coming}
    waits = Room.ALONE in rooms or (Room.MEASURING in rooms and Room.BESIDE not in rooms)
    with held(FIRST, there):
        done = visit(FIRST, coming)
        assert done.wait(0.1 if waits else 30) is not waits
    assert done.wait(30)


def test_a_sample_on_a_cpu_waits_only_for_the_cores_that_it_needs():
    host = Device("host", 10, 10, cores=8)
    with held(host, *[Room.BESIDE] * 4):
        assert visit(host, Room.MEASURING, threads=2).wait(30)
        with held(host, Room.BESIDE):
            done = visit(host, Room.MEASURING, threads=2)
            assert not done.wait(0.2)
        assert done.wait(30)


def test_a_cell_says_where_its_time_went_and_waiting_is_no_part_of_its_duration(run_case, runner):
    source = step_case("time.sleep(0.2)", set_up="time.sleep(0 if make.is_reference else 0.1)")
    rival = Turn()
    rival.take(runner.machine.host, Room.ALONE)
    threading.Timer(3, rival.release).start()
    seen = run_case(source)
    spent = dict(seen.phases_s)
    assert spent.pop("waiting") > 0
    assert spent["step"] >= 0.2 and spent["set-up"] >= 0.1 and "exit" in spent
    assert seen.duration_s == pytest.approx(sum(spent.values()), abs=0.01)


def test_a_killed_holder_frees_its_memory_and_its_turn():
    code = """if True:
        from torchrepro.services.execution.turns import *
        with reserve([Device("first", 10, 10)], 9) as device:
            turn = Turn(); turn.take(device, Room.ALONE); print(flush=True); input()
    """
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe) as holder:
        holder.stdout.readline()
        turn = Turn()
        freed = in_thread(lambda: (reserve_briefly([FIRST], 9), turn.take(FIRST), turn.release()))
        assert not freed.wait(0.3)
        holder.kill()
    assert freed.wait(30)


def test_two_runs_at_once_never_overlap_samples_and_share_one_results_folder(project):
    body = """
    start = time.time(); time.sleep(0.02); calls.append(1)
    is_sample = len(calls) > 4
    open("steps", "a").write(f"{os.getpid()} {start} {time.time()} {is_sample:d}\\n")
    """
    options = f"threads={os.cpu_count()}"
    project.case("".join(step_case(body, name, options, "calls = []") for name in ("one", "two")))
    both = [project.start("pytest", "--repro-mode=cpu", *n) for n in (["-n", "2"], [])]
    assert [project.finish(each).status for each in both] == [0, 0]
    steps = [list(map(float, line.split())) for line in (project.path / "steps").open()]
    assert len({pid for pid, _, _, is_sample in steps if is_sample}) == 8
    assert all(a[2] <= b[1] or b[2] <= a[1] for a, b in combinations(steps, 2) if a[3] or b[3])
    assert [len(run.cells) for run in project.runs()] == [4, 4]


def test_a_model_and_a_cell_with_a_control_take_all_their_samples(run_case):
    control = "variants={'reported': {}, 'twin': {}}, control=Control('twin', 1000)"
    kinds = ("", "kind='model'", control)
    cells = [run_case(step_case("pass", options=each), timed=True) for each in kinds]
    brief, *full = (len(cell.timing.samples_s) for cell in cells)
    assert 5 <= brief <= 7 < min(full)


@pytest.mark.parametrize("crowded", [False, True])
def test_timings_say_whether_their_threads_had_to_wait_for_a_core(run_case, crowded):
    if not crowded:
        source = step_case("time.sleep(0.05)", options="threads=1")
    else:
        rivals = """
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
            for _ in range(2):
                subprocess.Popen(["sh", "-c", "while :; do :; done"])
        """
        source = step_case("sum(range(200_000))", options="threads=1", set_up=rivals)
    assert run_case(source, timed=True).timing.disturbed is crowded


@pytest.mark.parametrize(("policy", "spins"), [(None, "10000"), ("ACTIVE", "unset")])
def test_idle_threads_spin_briefly_unless_the_user_has_a_policy(project, policy, spins):
    project.case(step_case('make.note(os.environ.get("GOMP_SPINCOUNT", "unset"))'))
    env = {"OMP_WAIT_POLICY": policy, "GOMP_SPINCOUNT": None, "TORCHREPRO_SESSION": None}
    project.cli("run", ".", "--mode=cpu-native", "--no-timing", env=env)
    assert project.runs()[0].cells[0].notes == (spins,)
