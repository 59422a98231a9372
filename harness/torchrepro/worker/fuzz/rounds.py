"""A round: one new call, held against the judge, against its own pieces, and in other layouts."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import replace
from typing import Callable

import torch

from torchrepro.shared.calls import call_changes
from torchrepro.shared.calls.description import Call, Layout, tensor_names
from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.messages.fuzzing import EFFORT_OF_COMPILING, Round, RoundTask
from torchrepro.worker.fuzz import batches, extremes, layouts, samples, starts, trials
from torchrepro.worker.fuzz.generators import chains, custom_kernels, networks
from torchrepro.worker.fuzz.round_stats import Poisoned, RoundStats, elements
from torchrepro.worker.fuzz.sampler import Unsuitable
from torchrepro.worker.fuzz.trials import UnjudgedRun
from torchrepro.worker.ops import descriptions

_VARIATIONS, _FEW_VARIATIONS, _MOST_VARIATIONS = 6, 3, 14
_EXTREMES, _COMPILED_EXTREMES = 3, 10
_LARGE = 50_000
_EFFORT_OF_A_KERNEL = 100


def play(task: RoundTask, send: Callable[[Round], None]) -> None:
    stats = RoundStats(task, send)
    with contextlib.suppress(Poisoned):
        _play(stats)
    send(replace(stats.done, running=None))


def _play_a_kernel(stats: RoundStats, line: str) -> None:
    """Its own oracles try other layouts and rows, so each step is one new call."""
    call = samples.parse(line).call
    for number in range(_FEW_VARIATIONS):
        if stats.begins_a_step() and any(e.device == call.device for e in stats.task.modes):
            other = custom_kernels.near(call, stats.rng(number))
            stats.spend(_EFFORT_OF_A_KERNEL)
            stats.count(other, stats.run_and_judge(other))


def _play(stats: RoundStats) -> None:
    lines = samples.lines(stats.task.folder, stats.task.operator) if stats.task.samples_only else []
    if lines and samples.parse(lines[0]).call.kernel:
        _play_a_kernel(stats, stats.rng("start").choice(lines))
        return
    start = starts.draw_start(stats.task, stats.rng("start"), functools.partial(_measure, stats))
    if start is None or (start.is_guess and not _is_valid_on_the_host(stats, start.call)):
        return
    call, is_first = start.call, not stats.task.first_step
    plain = stats.run(call)
    if plain.error:
        stats.count(call, trials.of_error(call, stats.seed, plain.error))
        return
    returns_one = "output" in plain.outputs or not plain.results
    call = replace(call, gradients=_gradients(call, plain), returns_one=returns_one)
    if call.compiled:
        _compile(stats, call, plain)
        return
    verdict = stats.judge(call, plain)
    if is_first:
        stats.count(call, verdict)
    if not verdict.shows_no_fault:
        return
    if stats.begins_a_step() and verdict.checked:
        batches.check(stats, call, plain)
    if stats.begins_a_step() and layouts.unusual(call):
        stats.count(call_changes.all_dense(call), stats.judge(call_changes.all_dense(call), plain))
    for number in range(_EXTREMES if elements(call, plain) <= _LARGE else 0):
        other = extremes.varied(call, stats.rng(f"values {number}"))
        if other != call and stats.begins_a_step() and not (ran := stats.run(other)).error:
            stats.count(other, stats.judge(other, ran))
    wanted = _FEW_VARIATIONS if elements(call, plain) > _LARGE else _VARIATIONS
    tried = {call.identity}
    for number in range(_MOST_VARIATIONS):
        rng = stats.rng(number)
        takes_out = start.takes_out and rng.random() < 0.3
        other = _with_out(call, plain) if takes_out else call
        # The judge cannot replay the order of equal values where results go to `out`.
        whole = other.tensors if takes_out else ()
        other = layouts.varied(other, rng, {*plain.results, *whole})
        known = len(stats.done.kernels)
        if stats.begins_a_step() and other.identity not in tried:
            _against_dense(stats, other, plain, verdict)
        tried.add(other.identity)
        wanted += 2 if len(stats.done.kernels) > known else 0
        if number + 1 >= wanted:
            break


def _against_dense(stats: RoundStats, call: Call, dense: UnjudgedRun, verdict: Judgement) -> None:
    """Results that equal those of the dense call share its verdict, which saves judging."""
    own = stats.run(call)
    if own.error:
        stats.count(call, trials.of_error(call, stats.seed, own.error))
        return
    values = trials.values_of(call, stats.seed)
    expected = trials.run(call_changes.all_dense(call), stats.seed, values) if values else dense
    if own.kept_its_margins and trials.are_equal(
        _without_outs(call, own), _without_outs(call, expected)
    ):
        found = verdict
    else:
        found = stats.judge(call, own)
    stats.count(call, found)
    if call.device == "cuda":  # The next call gets this memory, and must not find the answer.
        for each in own.results.values():
            if each.is_floating_point() and each.is_contiguous() and not each._is_zerotensor():
                each.fill_(torch.nan)


def _compile(stats: RoundStats, call: Call, plain: UnjudgedRun) -> None:
    """Compiling is slow, so a round has one layout. Other values find its kernels cached."""
    other = layouts.varied(call, stats.rng(0), set(plain.results))
    if stats.rng("layout").random() < 0.6 and not stats.run(other).error:
        call = other
    is_chain = call.operator in chains.NAMES and call.operator != chains.FUNCTIONS
    count = 0 if is_chain else _COMPILED_EXTREMES
    drawn = (extremes.varied(call, stats.rng(f"values {number}")) for number in range(count))
    for each in {str(e): e for e in (*drawn, call)}.values():
        if not stats.begins_a_step():
            continue
        eager = replace(each, compiled=False)
        found = stats.judge(eager, plain)
        if found.outcome.failed:  # A chain's updates may overlap, which torch leaves undefined.
            stats.count(eager, trials.REFUSED if each.source else found)
            continue
        stats.spend(EFFORT_OF_COMPILING if each is call else EFFORT_OF_COMPILING / 10)
        found = stats.run_and_judge(each)
        for faulty in networks.faulty_parts(each, found) or [each]:
            stats.count(faulty, found)


def _is_valid_on_the_host(stats: RoundStats, call: Call) -> bool:
    """On a GPU an index out of range trips an assertion, which costs a process."""
    if call.device == "cpu" or all(each.is_float for each in call.tensors.values()):
        return True
    error = stats.run(replace(call_changes.on(call, "cpu"), order=0)).error
    return error is None or "not implemented for" in error


def _measure(stats: RoundStats, call: Call) -> int:
    found = stats.run(replace(call_changes.on(call, "cpu"), order=0))
    if found.error:
        raise Unsuitable
    return sum(each.numel() for each in found.results.values())


def _dense_like(tensor: torch.Tensor) -> Layout:
    return replace(descriptions.layout(tensor).dense(), requires_grad=False)


def _gradients(call: Call, ran: UnjudgedRun) -> dict[str, Layout]:
    floats = [each for each in map(_dense_like, ran.outputs.values()) if each.is_float]
    return {str(place): each for place, each in enumerate(floats)} if call.order else {}


def _with_out(call: Call, ran: UnjudgedRun) -> Call:
    """Autograd takes no `out`."""
    results = [_dense_like(each) for each in ran.outputs.values()]
    if not results or call.flags.autocast or "out" in call.arguments:
        return call
    outs = {f"out{place}" if results[1:] else "out": each for place, each in enumerate(results)}
    given = [{"tensor": name} for name in outs]
    tensors = {name: replace(each, requires_grad=False) for name, each in call.tensors.items()}
    arguments = {**call.arguments, "out": {"tuple": given} if given[1:] else given[0]}
    return replace(call, tensors={**tensors, **outs}, arguments=arguments, gradients={}, order=0)


def _outs(call: Call) -> list[str]:
    return tensor_names(call.arguments.get("out"))


def _without_outs(call: Call, ran: UnjudgedRun) -> trials.Named:
    """A call with `out` returns those very tensors, and has no gradients."""
    return ran.outputs if _outs(call) else ran.results
