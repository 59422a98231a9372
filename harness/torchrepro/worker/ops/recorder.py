"""Recording each distinct operator call of a running program, forward and backward."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchrepro.worker.ops import observation, operators, sites
from torchrepro.worker.ops.call_log import Flight, Journal
from torchrepro.worker.ops.observation import Unseen
from torchrepro.worker.ops.operators import Operator, tensors_in
from torchrepro.worker.ops.saved_inputs import Keeper
from torchrepro.worker.ops.step_limit import Enough, Limit

_MOST_CALLS = 1000
_MOST_NODES = 32
_graph_task = getattr(torch._C, "_current_graph_task_id", lambda: -1)


@dataclass
class _Call:
    """One call that autograd may come back to. It holds no node: that would be a cycle."""

    number: int
    site: int
    device: torch.device
    values: dict[str, torch.Tensor]
    """Its inputs, if they are to be saved."""
    gradients: dict[int, Any] = field(default_factory=dict)
    backward: int = -1
    is_new: bool = False


class Recorder:
    def __init__(self, folder: str, settings: Mapping[str, Any]) -> None:
        self._journal = Journal(folder)
        self._limit = Limit(settings["steps"], settings["seconds"])
        self._save: bool = settings["save_tensors"]
        self._sync: bool = settings["sync"]
        self._numbers: dict[Any, int] = {}
        self._counter = itertools.count()
        self._distinct = 0
        self._said: set[Any] = set()
        self._raised: tuple[int, str] | None = None
        self._keeper = Keeper(self._journal.folder)
        self._active = False
        os.register_at_fork(after_in_child=lambda: setattr(self, "_active", False))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with operators.intercepted(self._handle), contextlib.ExitStack() as undo:
            self._limit.watch(undo)
            self._journal.write("start", torch=str(torch.__version__))
            self._active = True
            undo.callback(setattr, self, "_active", False)
            yield

    def ended(self, error: BaseException) -> None:
        """Say how the program ended, and whether a recorded call was the cause."""
        if not self._active or isinstance(error, Enough):
            return
        if isinstance(error, SystemExit):
            if not error.code or error.__context__ is None:
                return
            error = error.__context__
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        flights = list(self._journal.flights.values())
        in_backward = next(filter(_came_from_backward, causes), None)
        identities = [_identity(each) for each in causes]
        if flights and in_backward and self._raised not in identities:
            self._fail(flights[-1], in_backward)
        self._write("end", error=_message(error), by_call=self._raised in identities)

    def _handle(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._active:
            return operator.original(*args, **kwargs)
        if reached := self._limit.reached():
            self._once("stopped", after=reached)
            raise Enough
        arguments = operator.bind(args, kwargs)
        try:
            call = self._see(operator.name, arguments)
        except Exception as error:  # Whatever is wrong with the call, torch is the one to say it.
            self._once("unseen", what=str(error) if isinstance(error, Unseen) else "odd arguments")
            call = None
        if call is None:
            return operator.original(*args, **kwargs)
        outer = self._outer_flight()
        flight = (call.number, -1, call.site, 0)
        self._enter(call, flight)
        try:
            result = operator.original(*args, **kwargs)
            self._wait(call)
        except Exception as error:
            site = self._site(sites.caller(), with_layer=True)
            self._fail((call.number, -1, site, 0), error)
            raise
        finally:
            self._journal.enter(outer) if outer else self._journal.leave()
        outputs = tensors_in(result)
        if call.is_new or self._save:
            self._inspect(call, flight, arguments, outputs)
        if outputs and outputs[0].grad_fn is not None:
            try:
                self._follow(call, arguments, outputs)
            except AttributeError:  # Nodes have had their hooks since torch 1.13.
                self._once("unseen", what="the way backward, which this torch cannot show")
        return result

    def _see(self, name: str, arguments: dict[str, Any]) -> _Call:
        if torch._C._is_tracing():
            raise Unseen("traced or wrapped tensors")
        devices = [each.device for each in arguments.values() if isinstance(each, torch.Tensor)]
        device = next((each for each in devices if each.type != "cpu"), devices[0])
        if device.type not in ("cpu", "cuda"):
            raise Unseen(f"{device.type} tensors")
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise Unseen("tensors in a CUDA graph")
        flags = observation.call_flags(name, device.type)
        key = (observation.call_key(name, arguments), *flags.values())
        number = self._numbers.get(key)
        is_new = number is None
        site = self._site(sites.caller(), with_layer=is_new)
        if number is None:
            facts = observation.describe(name, arguments)
            number = self._numbers[key] = next(self._counter)
            self._distinct += 1
            facts.update(flags=flags, site=site, extra=self._distinct > _MOST_CALLS)
            self._write("call", number=number, device=device.type, **facts)
        values = observation.named_tensors(arguments) if self._save else {}
        if self._save and name == "ctc_loss":
            for each in ("input_lengths", "target_lengths"):
                values[each] = torch.as_tensor(arguments[each])
        return _Call(
            number, site, device, {k: v.detach() for k, v in values.items()}, is_new=is_new
        )

    def _site(self, frame: Any, *, with_layer: bool) -> int:
        key = (frame.f_code, frame.f_lineno)
        if not with_layer and key in self._numbers:
            return self._numbers[key]
        number = next(self._counter)
        self._write("site", number=number, **sites.describe(frame, with_layer=with_layer))
        if not with_layer:
            self._numbers[key] = number
        return number

    def _outer_flight(self) -> Flight | None:
        """The backward that is recomputing this call, if any. Others were left by an exception."""
        flights = self._journal.flights
        if flights and _graph_task() == -1:
            for thread, flight in list(flights.items()):
                if flight[3]:
                    self._journal.leave(thread)
        return flights.get(threading.get_ident())

    def _enter(self, call: _Call, flight: Flight) -> None:
        self._wait(call)  # An earlier kernel's fault must not be blamed on this call.
        if call.is_new:
            self._note_memory(call.device)
        if self._save:
            self._keeper.keep(call.number, call.values)
        self._journal.enter(flight)

    def _wait(self, call: _Call) -> None:
        """CUDA reports a fault late. Waiting for every call would slow a step severalfold."""
        wanted = call.device.type == "cuda" and (call.is_new or self._sync)
        if wanted and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(call.device)

    def _note_memory(self, device: torch.device | None) -> None:
        if torch.cuda.is_initialized() and (device is None or device.type == "cuda"):
            with contextlib.suppress(RuntimeError):  # After a fault, the last reading stands.
                free, total = torch.cuda.mem_get_info(
                    torch.cuda.current_device() if device is None else device.index
                )
                self._write("memory", free=free, total=total)

    def _fail(self, flight: Flight, error: BaseException | None) -> None:
        """`error` is None for a call that made NaN."""
        kind = "nan" if error is None else "raised"
        self._raised = self._raised if error is None else _identity(error)
        self._keeper.set_aside(flight[0], kind)
        self._note_memory(None)
        self._write(kind, flight=flight, error=None if error is None else _message(error))

    def _inspect(
        self,
        call: _Call,
        flight: Flight,
        arguments: Mapping[str, Any],
        outputs: Sequence[torch.Tensor],
    ) -> None:
        if call.is_new:
            self._write("outputs", number=call.number, outputs=[*map(observation.layout, outputs)])
        with contextlib.suppress(RuntimeError), torch.no_grad():
            if "nan" not in self._said and any(each.isnan().any() for each in outputs):
                inputs = observation.named_tensors(arguments)
                if all(x.isfinite().all() for name, x in inputs.items() if "mask" not in name):
                    self._said.add("nan")
                    self._fail(flight, None)

    def _follow(
        self, call: _Call, arguments: Mapping[str, Any], outputs: Sequence[torch.Tensor]
    ) -> None:
        """Hook the nodes that the call made: one for a fused kernel, more for a composite."""
        seen = {x.grad_fn for value in arguments.values() for x in tensors_in(value)}
        seen.add(None)
        slots: dict[Any, list[tuple[int, int]]] = {}
        for index, output in enumerate(outputs):
            if output.grad_fn not in seen:
                slots.setdefault(output.grad_fn, []).append((index, output.output_nr))
        nodes = list(slots)
        seen.update(nodes)
        for node in itertools.islice(nodes, _MOST_NODES):
            node.register_prehook(functools.partial(self._before, call, slots.get(node, ()), 1))
            node.register_hook(functools.partial(self._after, call))
            for parent, _ in node.next_functions:
                if parent not in seen and not hasattr(parent, "variable"):
                    seen.add(parent)
                    nodes.append(parent)

    def _before(self, call: _Call, slots: Any, phase: int, gradients: Any) -> None:
        if not self._active:
            return
        for index, slot in slots:
            if gradients[slot] is not None:
                with contextlib.suppress(Unseen, RuntimeError):
                    call.gradients[index] = (
                        observation.key(gradients[slot])[:4],
                        observation.layout(gradients[slot]),
                    )
                    if self._save:
                        call.values[f"gradient{index}"] = gradients[slot].detach()
        if slots or phase == 2:
            found = sorted(call.gradients.items())
            key = (call.number, phase, *((index, each[0]) for index, each in found))
            call.is_new = key not in self._numbers
            if call.is_new:
                self._numbers[key] = next(self._counter)
                layouts = {index: each[1] for index, each in found}
                facts = {"call": call.number, "order": phase, "gradients": layouts}
                self._write("backward", number=self._numbers[key], **facts)
            call.backward = self._numbers[key]
        self._enter(call, (call.number, call.backward, call.site, phase))

    def _after(self, call: _Call, results: Any, gradients: Any) -> None:
        if not self._active:
            return
        self._wait(call)
        self._journal.leave()
        if torch.is_grad_enabled():  # create_graph=True: these will be differentiated in turn.
            made = {each.grad_fn for each in tensors_in(results)}
            for node in made - {None, *(each.grad_fn for each in tensors_in(gradients))}:
                assert node is not None
                node.register_prehook(functools.partial(self._before, call, (), 2))
                node.register_hook(functools.partial(self._after, call))

    def _once(self, kind: str, **facts: str) -> None:
        if (key := (kind, *facts.values())) not in self._said:
            self._said.add(key)
            self._write(kind, **facts)

    def _write(self, kind: str, **facts: Any) -> None:
        try:
            self._journal.write(kind, **facts)
        except OSError:  # A full disk ends the recording, and not the user's program.
            self._active = False
            self._journal.mark_broken()


def _came_from_backward(error: BaseException) -> bool:
    names = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(name in ("torch.autograd", "torch.autograd.graph") for name in names)


def _identity(error: BaseException) -> tuple[int, str]:
    """Not the error itself: its traceback would keep a failed step's tensors alive."""
    return id(error), _message(error)


def _message(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}".rstrip(": ")[:4000]
    except Exception:
        return type(error).__name__
