"""A round: one new call, held against the judge, against its own pieces, and in other layouts."""

from __future__ import annotations

import contextlib
import random
from dataclasses import replace
from typing import Callable

import torch

from torchrepro import call_changes
from torchrepro.calls import Call, Layout, tensor_names
from torchrepro.codec import encode
from torchrepro.judgements import Judgement
from torchrepro.protocol import Outcome, Round, RoundTask, Suspect
from torchrepro.worker.cases import exceptions
from torchrepro.worker.fuzz import causes, layouts, pieces, starts, trials
from torchrepro.worker.fuzz.drawing import GRIDS, Unsuitable
from torchrepro.worker.fuzz.trials import Run
from torchrepro.worker.ops import descriptions

_VARIATIONS, _FEW_VARIATIONS, _MOST_VARIATIONS = 6, 3, 14
_OBSERVED_EVERY = 4
"""Of a round's steps. The profiler, which tells a new kernel, costs more than a small call."""
_LARGE = 50_000
_ELEMENTS_PER_EFFORT, _OPERATORS_PER_EFFORT = 10_000, 100
_EFFORT_OF_JUDGING, _EFFORT_OF_COMPILING, _EFFORT_OF_A_HUGE_CALL = 3, 2000, 5000
_PROBE_SIZES = (37, 38, 39)
"""Three in a row, since a window or a stride can make halves agree at some sizes by chance."""
_MOST_PROBED = 200_000
_MOST_IN_A_ROW = 24


class _Poisoned(Exception):
    """The GPU has faulted, so no later call of this process would work."""


def play(task: RoundTask, send: Callable[[Round], None]) -> None:
    player = _Player(task, send)
    with contextlib.suppress(_Poisoned):
        player.play()
    send(replace(player.done, running=None))


class _Player:
    def __init__(self, task: RoundTask, send: Callable[[Round], None]) -> None:
        self.done = Round()
        self._task = task
        self._send = send
        self._known = set(task.kernels)
        self._seed = random.Random(task.seed).randrange(1000)

    def play(self) -> None:
        start = starts.draw_start(self._task, self._rng("start"), self._measure)
        if start is None or (start.is_guess and not self._is_valid_on_the_host(start.call)):
            return
        call, is_first = start.call, not self._task.first_step
        plain = self._run(call)
        if plain.error:
            self._count(call, trials.of_error(call, self._seed, plain.error))
            return
        returns_one = "output" in plain.outputs or not plain.results
        call = replace(call, gradients=_gradients(call, plain), returns_one=returns_one)
        if call.compiled:
            self._compile(call, plain)
            return
        verdict = self._judge(call, plain)
        if is_first:
            self._count(call, verdict)
        if verdict.outcome is not Outcome.PASS:
            return
        if self._begins_a_step() and verdict.checked:
            self._against_pieces(call, plain)
        if self._begins_a_step() and layouts.unusual(call):
            self._count(
                call_changes.all_dense(call), self._judge(call_changes.all_dense(call), plain)
            )
        wanted = _FEW_VARIATIONS if _elements(call, plain) > _LARGE else _VARIATIONS
        tried = {call.identity}
        for number in range(_MOST_VARIATIONS):
            rng = self._rng(number)
            takes_out = start.takes_out and rng.random() < 0.3
            other = _with_out(call, plain) if takes_out else call
            # The judge cannot replay the order of equal values where results go to `out`.
            whole = other.tensors if takes_out else ()
            other = layouts.varied(other, rng, {*plain.results, *whole})
            known = len(self._known)
            if self._begins_a_step() and other.identity not in tried:
                self._against_dense(other, plain, verdict)
            tried.add(other.identity)
            wanted += 2 if len(self._known) > known else 0
            if number + 1 >= wanted:
                break

    def _against_dense(self, call: Call, dense: Run, verdict: Judgement) -> None:
        """Results that equal those of the dense call share its verdict, which saves judging."""
        own = self._run(call)
        if own.error:
            self._count(call, trials.of_error(call, self._seed, own.error))
            return
        values = trials.values_of(call, self._seed)
        expected = trials.run(call_changes.all_dense(call), self._seed, values) if values else dense
        if own.kept_its_margins and trials.are_equal(
            _without_outs(call, own), _without_outs(call, expected)
        ):
            found = verdict
        else:
            found = self._judge(call, own)
            twin = call_changes.all_dense(call)
            sums = (trials.summed_where_expanded(call, e.results) for e in (own, expected))
            if (
                values
                and found.outcome.failed
                and (
                    trials.are_close(*sums) or trials.judge(twin, self._seed, values).outcome.failed
                )
            ):
                found = Judgement(Outcome.PASS, "its repeated values make it ill-posed")
        self._count(call, found)
        if call.device == "cuda":  # The next call gets this memory, and must not find the answer.
            for each in own.results.values():
                if each.is_floating_point() and each.is_contiguous() and not each._is_zerotensor():
                    each.fill_(torch.nan)

    def _against_pieces(self, call: Call, whole: Run) -> None:
        """Float64 can share a fault of one size, which the batch's halves then do not have."""
        batch = _guess_batch(call, whole, self._rng("batch"))
        if batch is None or not self._agrees_in_pieces(call, batch, whole):
            return
        if call_changes.can_resize(call, batch.axes):
            self._with_no_rows(call, batch, whole)
            self._past_a_grid(call, batch, whole)
        is_one_row = call_changes.size_of(call, batch.axes) == 1
        if self._task.huge and not is_one_row and self._is_separable(call, batch):
            self._past_2g(call, batch, whole)

    def _agrees_in_pieces(self, call: Call, batch: pieces.Batch, whole: Run) -> bool:
        is_one_row = call_changes.size_of(call, batch.axes) == 1
        source = (pieces.with_a_twin if is_one_row else pieces.in_halves)(call, batch)
        parts = self._run(pieces.as_a_program(call, source))
        if parts.error:
            return False
        if trials.are_close(whole.results, parts.results):
            self._count(call, Judgement(Outcome.PASS))
            return True
        if _shapes(whole) == _shapes(parts) and self._is_separable(call, batch):
            held = replace(call, reference=source)
            self._count(held, self._judge(held, whole))
        return False

    def _with_no_rows(self, call: Call, batch: pieces.Batch, whole: Run) -> None:
        """Only a gradient that sums over the rows has values then, which must be zeros."""
        empty = call_changes.resized(call, batch.axes, 0)
        own = self._run(empty)
        if own.error:
            self._count(empty, trials.of_error(empty, self._seed, own.error))
        elif own.outputs.keys() != whole.outputs.keys() or any(
            each.numel() and each.any() for each in own.results.values()
        ):
            self._count(empty, self._judge(empty, own))

    def _past_a_grid(self, call: Call, batch: pieces.Batch, whole: Run) -> None:
        """Each half of such a batch fits in a CUDA grid, and the whole does not."""
        rows = call_changes.size_of(call, batch.axes)
        if call.device != "cuda" or _elements(call, whole) > _MOST_IN_A_ROW * rows:
            return
        long = call_changes.resized(call, batch.axes, GRIDS[-1])
        own = self._run(long)
        if own.error:
            self._count(long, trials.of_error(long, self._seed, own.error))
        else:
            self._agrees_in_pieces(long, batch, own)

    def _is_separable(self, call: Call, batch: pieces.Batch) -> bool:
        source = pieces.in_halves(call, batch)
        call = replace(call, order=0, gradients={}, flags=replace(call.flags, autocast=None))
        if "float" in call_changes.main_dtype(call):
            call = call_changes.retyped(call, "float64")
        for size in _PROBE_SIZES:
            probe = call_changes.resized(call, batch.axes, size)
            if _elements(probe, Run()) > _MOST_PROBED:
                return False
            whole, parts = self._run(probe), self._run(pieces.as_a_program(probe, source))
            if whole.error or parts.error or not trials.are_close(whole.results, parts.results):
                return False
        return True

    def _past_2g(self, call: Call, batch: pieces.Batch, small: Run) -> None:
        """In 16 bits, or in 32 with no gradient, so that it fits in 20 GiB."""
        width = max(each.element_size() for each in small.outputs.values())
        if (
            width > 4
            or "64" in call_changes.main_dtype(call)
            or "128" in call_changes.main_dtype(call)
        ):
            return
        sizes = [call.tensors[name].count for name in batch.axes]
        sizes += [each.numel() for each in small.outputs.values()]
        if not min(sizes) or sum(sizes) > 2.5 * max(sizes):
            return
        huge = pieces.past_2g(call, batch, max(sizes))
        huge = huge if "16" in call_changes.main_dtype(call) else replace(huge, order=0)
        self._announce(huge)
        self._spend(_EFFORT_OF_A_HUGE_CALL)
        self._count(huge, trials.judge(huge, self._seed))

    def _compile(self, call: Call, plain: Run) -> None:
        """Compiling is slow, so the round has only one call, in any layout that eager takes."""
        other = layouts.varied(call, self._rng(0), set(plain.results))
        if self._rng("layout").random() < 0.6 and not self._run(other).error:
            call = other
        if self._begins_a_step():
            self._announce(call)
            self._spend(_EFFORT_OF_COMPILING)
            found = trials.judge(call, self._seed)
            eager = replace(call, compiled=False)
            is_eager_s = found.outcome.failed and trials.judge(eager, self._seed).outcome.failed
            self._count(call, Judgement(Outcome.PASS, "eager fails too") if is_eager_s else found)

    def _is_valid_on_the_host(self, call: Call) -> bool:
        """On a GPU an index out of range trips an assertion, which costs a process."""
        if call.device == "cpu" or all(each.is_float for each in call.tensors.values()):
            return True
        error = self._run(replace(starts.on(call, "cpu"), order=0)).error
        return error is None or "not implemented for" in error

    def _measure(self, call: Call) -> int:
        found = self._run(replace(starts.on(call, "cpu"), order=0))
        if found.error:
            raise Unsuitable
        return sum(each.numel() for each in found.results.values())

    def _begins_a_step(self) -> bool:
        self.done = replace(self.done, step=self.done.step + 1)
        return self.done.step >= self._task.first_step

    def _announce(self, call: Call | None) -> None:
        if exceptions.gpu_fault():
            raise _Poisoned
        running = Suspect(encode(call), self._seed, None, causes.family(call)) if call else None
        self._send(replace(self.done, running=running))

    def _run(self, call: Call) -> Run:
        call = replace(call, compiled=False)
        self._announce(call)
        observes = self.done.step % _OBSERVED_EVERY == 0
        found = trials.run(call, self._seed, observes=observes)
        self._spend(_effort(call, found))
        if new := sorted(found.kernels - self._known):
            self._known.update(new)
            self.done = replace(self.done, kernels=(*self.done.kernels, *new))
        return found

    def _judge(self, call: Call, ran: Run) -> Judgement:
        """A reference that crashes or is slow says nothing of the call, which has run already."""
        self._announce(None)
        self._spend(_EFFORT_OF_JUDGING * _effort(call, ran))
        return trials.judge(call, self._seed)

    def _spend(self, effort: float) -> None:
        self.done = replace(self.done, effort=self.done.effort + effort)

    def _count(self, call: Call, found: Judgement) -> None:
        done = self.done
        if not found.outcome.ran:
            self.done = replace(done, refused=done.refused + 1)
            return
        operator = call.operator.removesuffix("_past_2g") if call.source else call.operator
        self.done = done = replace(
            done,
            calls=done.calls + 1,
            checked=done.checked + (found.checked or found.outcome.failed),
            operators=tuple(dict.fromkeys([*done.operators, operator])),
        )
        if found.outcome.failed:
            cause = causes.of(call, found, lambda each: trials.judge(each, self._seed))
            if all(cause != each.cause for each in done.suspects):
                suspect = Suspect(encode(call), self._seed, encode(found), cause)
                self.done = replace(done, suspects=(*done.suspects, suspect))
            self._spend(10 * _effort(call, Run()))

    def _rng(self, purpose: object) -> random.Random:
        return random.Random(f"{self._task.seed} {purpose}")


def _elements(call: Call, ran: Run) -> int:
    sizes = [each.count for each in call.tensors.values()]
    return max([*sizes, *(each.numel() for each in ran.results.values())], default=0)


def _shapes(ran: Run) -> list[torch.Size]:
    return [each.shape for each in ran.results.values()]


def _effort(call: Call, ran: Run) -> float:
    return 1 + _elements(call, ran) / _ELEMENTS_PER_EFFORT + ran.operators / _OPERATORS_PER_EFFORT


def _dense_like(tensor: torch.Tensor) -> Layout:
    return replace(descriptions.layout(tensor).dense(), requires_grad=False)


def _gradients(call: Call, ran: Run) -> dict[str, Layout]:
    floats = [each for each in map(_dense_like, ran.outputs.values()) if each.is_float]
    return {str(place): each for place, each in enumerate(floats)} if call.order else {}


def _with_out(call: Call, ran: Run) -> Call:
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


def _without_outs(call: Call, ran: Run) -> trials.Named:
    """A call with `out` returns those very tensors, and has no gradients."""
    return ran.outputs if _outs(call) else ran.results


def _guess_batch(call: Call, ran: Run, rng: random.Random) -> pieces.Batch | None:
    outputs = list(ran.outputs.values())
    shape = next(iter(call.tensors.values())).shape if call.tensors else ()
    if not shape or not outputs or ran.results.keys() & call.tensors.keys():
        return None
    if "unique" in call.name:  # Its rows look independent until two of them are equal.
        return None
    axis = rng.choice([0, rng.randrange(-len(shape), 0)])
    axes = call_changes.at(replace(call, gradients={}), axis, shape[axis])
    fits = all(
        each.dim() and each.dim() >= -axis and each.size(axis) == shape[axis] for each in outputs
    )
    if not shape[axis] or not fits or not pieces.can_split(call, axes):
        return None
    return pieces.Batch(axes, axis, "output" not in ran.outputs)
