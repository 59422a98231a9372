"""Recording each distinct operator call of a running program, forward and backward.

A convolution, a norm or the like is recorded as its public function, with its backward pass, since
`shrink` can name its sizes. Every other operator is recorded as the watch shows it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import os
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchrepro.shared.calls import description
from torchrepro.shared.calls.description import Layout, Position, Site
from torchrepro.worker.judge.references import placing
from torchrepro.worker.observers.recorder import operators
from torchrepro.worker.observers.recorder.log_writer import LogWriter
from torchrepro.worker.observers.recorder.saved_inputs import InputSaver
from torchrepro.worker.ops import family_descriptions as descriptions
from torchrepro.worker.ops import interception
from torchrepro.worker.ops.arguments import NotRecordable
from torchrepro.worker.ops.interception import LiveCall
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import modes, observer, places
from torchrepro.worker.watch.regions import graph_task
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

_MOST_CALLS = 1000
_MOST_NODES = 32


@dataclass
class _TrackedCall:
    """One call that autograd may come back to. It holds no node, which would make a cycle."""

    number: int
    site: int
    device: torch.device
    values: dict[str, torch.Tensor]
    """Its inputs, if they are to be saved."""
    gradients: dict[int, tuple[Any, Layout]] = field(default_factory=dict)
    backward: int = -1
    is_new: bool = False


class CallRecorder(observer.Observer):
    def __init__(self, watch: Watch, settings: description.CaptureSettings) -> None:
        self._watch = watch
        self._log = LogWriter(watch.folder)
        self._settings = settings
        self._started = time.monotonic()
        self._save, self._sync = settings.save_tensors, settings.sync
        self._numbers: dict[Any, int] = {}
        self._counter = itertools.count()
        self._distinct: collections.Counter[bool] = collections.Counter()
        self._said: set[object] = set()
        self._has_seen_nan = False
        self._raised: tuple[int, str] | None = None
        self._saver = InputSaver(watch.folder)
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(interception.intercepted(self._handle))
        self._log.write(description.TorchImported(str(torch.__version__)))
        self._active = True

    def operator(self, call: observer.LiveCall, proceed: observer.Proceed) -> Any:
        if not self._active or self._outer_position():  # It is a part of a recorded function.
            return proceed()
        tracked = self._seen(functools.partial(self._see_operator, call))
        if tracked is None:
            return proceed()
        return self._run(tracked, Position(tracked.number, tracked.site, order=_order()), proceed)

    def forked(self) -> None:
        self._active = False

    def close(self, interrupted: bool) -> None:
        steps = self._settings.steps
        is_out_of_time = any(isinstance(each, description.ProgramStopped) for each in self._said)
        if self._active and self._watch.regions.was_stopped and not is_out_of_time:
            self._write(description.ProgramStopped("1 step" if steps == 1 else f"{steps} steps"))
        self._active = False
        self._undo.close()

    def raised(self, error: BaseException) -> None:
        """Say how the program ended, and whether a recorded call was the cause."""
        if not self._active:
            return
        if isinstance(error, SystemExit):
            if not error.code or error.__context__ is None:
                return
            error = error.__context__
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        positions = list(self._log.positions.values())
        in_backward = next(filter(_came_from_backward, causes), None)
        identities = [_identity(each) for each in causes]
        if positions and in_backward and self._raised not in identities:
            self._fail(positions[-1], in_backward)
        self._write(
            description.ProgramRaised(places.message(error), by_call=self._raised in identities)
        )

    def _handle(self, live: LiveCall) -> Any:
        call = self._seen(functools.partial(self._see, live)) if self._active else None
        if call is None:
            return live.run()
        position = Position(call.number, call.site)
        put_back = modes.take_off()  # Under a mode, some functions choose other operators.
        try:
            result = self._run(call, position, live.run)
        finally:
            put_back()
        outputs = tensors_in(result)
        if call.is_new or self._save:
            with self._watch.unseen():
                self._inspect(call, position, live.arguments, outputs)
        if outputs and outputs[0].grad_fn is not None:
            try:
                self._follow(call, live.arguments, outputs)
            except AttributeError:  # Nodes have had their hooks since torch 1.13.
                self._once(
                    description.NotRecorded("the way backward, which this torch cannot show")
                )
        return result

    def _seen(self, see: Callable[[], _TrackedCall | None]) -> _TrackedCall | None:
        seconds = self._settings.seconds
        if seconds is not None and time.monotonic() - self._started >= seconds:
            self._once(description.ProgramStopped(f"{seconds:g} s"))
            self._watch.end_program()
        try:
            return see()
        except Exception as error:  # Whatever is wrong with the call, torch is the one to say it.
            what = str(error) if isinstance(error, NotRecordable) else "odd arguments"
            self._once(description.NotRecorded(f"calls on {what}"))
            return None

    def _run(self, call: _TrackedCall, position: Position, run: observer.Proceed) -> Any:
        outer = self._outer_position()
        self._enter(call, position)
        try:
            result = run()
            self._wait(call)
        except Exception as error:
            self._fail(position, error)
            raise
        finally:
            self._log.enter(outer) if outer else self._log.leave()
        return result

    def _see_operator(self, live: observer.LiveCall) -> _TrackedCall | None:
        key = operators.key(live)
        if key is None:
            return None
        is_new = key not in self._numbers
        if is_new and (why := operators.why_left_out(live)):
            self._once(description.NotRecorded(f"{live.name}: {why}"))
            return None
        if is_new:
            self._add(key, operators.describe(live, self._place()))
        tensors = operators.tensors(live)
        values = {name: each.detach() for name, each in tensors.items()} if self._save else {}
        device = placing.device_among(tensors.values())
        return _TrackedCall(self._numbers[key], self._site(), device, values, is_new=is_new)

    def _add(self, key: Any, call: description.Call) -> None:
        self._numbers[key] = next(self._counter)
        self._distinct[call.is_overload] += 1
        is_over_limit = self._distinct[call.is_overload] > _MOST_CALLS
        self._write(description.NewCall(self._numbers[key], call, is_over_limit))
        self._watch.news()

    def _see(self, live: LiveCall) -> _TrackedCall:
        name, arguments = live.name, live.arguments
        if torch._C._is_tracing():
            raise NotRecordable("traced or wrapped tensors")
        devices = [each.device for each in arguments.values() if isinstance(each, torch.Tensor)]
        device = next((each for each in devices if each.type != "cpu"), devices[0])
        if device.type not in ("cpu", "cuda"):
            raise NotRecordable(f"{device.type} tensors")
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise NotRecordable("tensors in a CUDA graph")
        flags = descriptions.call_flags(name, device.type)
        key = (descriptions.call_key(name, arguments), flags)
        is_new = key not in self._numbers
        if is_new:
            with self._watch.unseen():
                self._add(key, descriptions.describe(live, device.type, flags, self._place()))
        number, site = self._numbers[key], self._site()
        values = descriptions.named_tensors(arguments) if self._save else {}
        if self._save and name == "ctc_loss":
            for each in ("input_lengths", "target_lengths"):
                values[each] = torch.as_tensor(arguments[each])
        return _TrackedCall(
            number, site, device, {k: v.detach() for k, v in values.items()}, is_new=is_new
        )

    def _place(self) -> Site:
        place = self._watch.place()
        own = f"{os.path.basename(place.file)}:{place.number}   {place.code}".rstrip()
        layer = place.module if "." in (place.module or "") else None
        return Site(place.inside, own, layer) if place.inside else Site(own, None, layer)

    def _site(self) -> int:
        place = self._watch.place()
        if place not in self._numbers:
            self._numbers[place] = next(self._counter)
            self._write(description.NewSite(self._numbers[place], self._place()))
        return self._numbers[place]

    def _outer_position(self) -> Position | None:
        """The backward that is recomputing this call, if any. Others were left by an exception."""
        positions = self._log.positions
        if positions and graph_task() == -1:
            for thread, position in list(positions.items()):
                if position.order:
                    self._log.leave(thread)
        return positions.get(threading.get_ident())

    def _enter(self, call: _TrackedCall, position: Position) -> None:
        self._wait(call)  # An earlier kernel's fault must not be blamed on this call.
        if call.is_new:
            self._note_memory(call.device)
        if self._save:
            with self._watch.unseen():
                self._saver.save(call.number, call.values)
        self._log.enter(position)

    def _wait(self, call: _TrackedCall) -> None:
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
                self._write(description.GpuMemory(free, total))

    def _fail(self, position: Position, error: BaseException | None) -> None:
        """`error` is None for a call that made NaN."""
        entry = description.CallFailed(position, None if error is None else places.message(error))
        self._raised = self._raised if error is None else _identity(error)
        self._saver.set_aside(entry)
        self._note_memory(None)
        self._write(entry)

    def _inspect(
        self,
        call: _TrackedCall,
        position: Position,
        arguments: Mapping[str, Any],
        outputs: Sequence[torch.Tensor],
    ) -> None:
        if call.is_new:
            self._write(
                description.CallReturned(call.number, tuple(map(descriptions.layout, outputs)))
            )
        with contextlib.suppress(RuntimeError), torch.no_grad():
            if not self._has_seen_nan and any(each.isnan().any() for each in outputs):
                inputs = descriptions.named_tensors(arguments)
                if all(x.isfinite().all() for name, x in inputs.items() if "mask" not in name):
                    self._has_seen_nan = True
                    self._fail(position, None)

    def _follow(
        self, call: _TrackedCall, arguments: Mapping[str, Any], outputs: Sequence[torch.Tensor]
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

    def _before(self, call: _TrackedCall, slots: Any, order: int, gradients: Any) -> None:
        if not self._active:
            return
        for index, slot in slots:
            if gradients[slot] is not None:
                with contextlib.suppress(NotRecordable, RuntimeError):
                    call.gradients[index] = (
                        descriptions.key(gradients[slot])[:4],
                        descriptions.layout(gradients[slot]),
                    )
                    if self._save:
                        call.values[f"gradient{index}"] = gradients[slot].detach()
        if slots or order == 2:
            found = sorted(call.gradients.items())
            key = (call.number, order, *((index, each[0]) for index, each in found))
            call.is_new = key not in self._numbers
            if call.is_new:
                self._numbers[key] = next(self._counter)
                layouts = {str(index): each[1] for index, each in found}
                self._write(
                    description.NewBackward(self._numbers[key], call.number, order, layouts)
                )
            call.backward = self._numbers[key]
        self._enter(call, Position(call.number, call.site, call.backward, order))

    def _after(self, call: _TrackedCall, results: Any, gradients: Any) -> None:
        if not self._active:
            return
        self._wait(call)
        self._log.leave()
        if torch.is_grad_enabled():  # Under create_graph=True, these are differentiated in turn.
            made = {each.grad_fn for each in tensors_in(results)}
            for node in made - {None, *(each.grad_fn for each in tensors_in(gradients))}:
                assert node is not None
                node.register_prehook(functools.partial(self._before, call, (), 2))
                node.register_hook(functools.partial(self._after, call))

    def _once(self, entry: object) -> None:
        if entry not in self._said:
            self._said.add(entry)
            self._write(entry)

    def _write(self, entry: object) -> None:
        try:
            self._log.write(entry)
        except OSError:  # A full disk ends the recording, and not the user's program.
            self._active = False
            self._log.mark_cut_short()


def _came_from_backward(error: BaseException) -> bool:
    names = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(name in ("torch.autograd", "torch.autograd.graph") for name in names)


def _identity(error: BaseException) -> tuple[int, str]:
    """Keeping the error itself would keep a failed step's tensors alive, in its traceback."""
    return id(error), places.message(error)


def _order() -> int:
    return int(graph_task() != -1)
