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

from torchrepro import calls
from torchrepro.calls import Layout, Position, Site
from torchrepro.worker.ops import call_sites, interception
from torchrepro.worker.ops import family_descriptions as descriptions
from torchrepro.worker.ops.family_descriptions import NotRecordable
from torchrepro.worker.ops.interception import LiveCall, tensors_in
from torchrepro.worker.ops.log_writer import LogWriter
from torchrepro.worker.ops.saved_inputs import InputSaver
from torchrepro.worker.ops.step_limit import LimitReached, StepLimit

_MOST_CALLS = 1000
_MOST_NODES = 32
_graph_task = getattr(torch._C, "_current_graph_task_id", lambda: -1)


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


class CallRecorder:
    def __init__(self, folder: str, settings: calls.CaptureSettings) -> None:
        self._log = LogWriter(folder)
        self._limit = StepLimit(settings.steps, settings.seconds)
        self._save, self._sync = settings.save_tensors, settings.sync
        self._numbers: dict[Any, int] = {}
        self._counter = itertools.count()
        self._distinct = 0
        self._said: set[object] = set()
        self._has_seen_nan = False
        self._raised: tuple[int, str] | None = None
        self._saver = InputSaver(folder)
        self._active = False
        os.register_at_fork(after_in_child=lambda: setattr(self, "_active", False))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with interception.intercepted(self._handle), contextlib.ExitStack() as undo:
            self._limit.watch(undo)
            self._log.write(calls.TorchImported(str(torch.__version__)))
            self._active = True
            undo.callback(setattr, self, "_active", False)
            yield

    def ended(self, error: BaseException) -> None:
        """Say how the program ended, and whether a recorded call was the cause."""
        if not self._active or isinstance(error, LimitReached):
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
        self._write(calls.ProgramRaised(_message(error), by_call=self._raised in identities))

    def _handle(self, live: LiveCall) -> Any:
        if not self._active:
            return live.run()
        if reached := self._limit.reached():
            self._once(calls.ProgramStopped(reached))
            raise LimitReached
        try:
            call = self._see(live)
        except Exception as error:  # Whatever is wrong with the call, torch is the one to say it.
            what = str(error) if isinstance(error, NotRecordable) else "odd arguments"
            self._once(calls.NotRecorded(what))
            call = None
        if call is None:
            return live.run()
        outer = self._outer_position()
        position = Position(call.number, call.site)
        self._enter(call, position)
        try:
            result = live.run()
            self._wait(call)
        except Exception as error:
            site, _ = self._new_site(call_sites.caller(), with_layer=True)
            self._fail(Position(call.number, site), error)
            raise
        finally:
            self._log.enter(outer) if outer else self._log.leave()
        outputs = tensors_in(result)
        if call.is_new or self._save:
            self._inspect(call, position, live.arguments, outputs)
        if outputs and outputs[0].grad_fn is not None:
            try:
                self._follow(call, live.arguments, outputs)
            except AttributeError:  # Nodes have had their hooks since torch 1.13.
                self._once(calls.NotRecorded("the way backward, which this torch cannot show"))
        return result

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
        number = self._numbers.get(key)
        is_new = number is None
        if number is None:
            site, place = self._new_site(call_sites.caller(), with_layer=True)
            described = descriptions.describe(live, device.type, flags, place)
            number = self._numbers[key] = next(self._counter)
            self._distinct += 1
            self._write(calls.NewCall(number, described, self._distinct > _MOST_CALLS))
        else:
            site = self._known_site(call_sites.caller())
        values = descriptions.named_tensors(arguments) if self._save else {}
        if self._save and name == "ctc_loss":
            for each in ("input_lengths", "target_lengths"):
                values[each] = torch.as_tensor(arguments[each])
        return _TrackedCall(
            number, site, device, {k: v.detach() for k, v in values.items()}, is_new=is_new
        )

    def _new_site(self, frame: Any, *, with_layer: bool) -> tuple[int, Site]:
        number, site = next(self._counter), call_sites.describe(frame, with_layer=with_layer)
        self._write(calls.NewSite(number, site))
        return number, site

    def _known_site(self, frame: Any) -> int:
        """A repeated call is known by its line alone, since finding its layer is slow."""
        key = (frame.f_code, frame.f_lineno)
        if key not in self._numbers:
            self._numbers[key], _ = self._new_site(frame, with_layer=False)
        return self._numbers[key]

    def _outer_position(self) -> Position | None:
        """The backward that is recomputing this call, if any. Others were left by an exception."""
        positions = self._log.positions
        if positions and _graph_task() == -1:
            for thread, position in list(positions.items()):
                if position.order:
                    self._log.leave(thread)
        return positions.get(threading.get_ident())

    def _enter(self, call: _TrackedCall, position: Position) -> None:
        self._wait(call)  # An earlier kernel's fault must not be blamed on this call.
        if call.is_new:
            self._note_memory(call.device)
        if self._save:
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
                self._write(calls.GpuMemory(free, total))

    def _fail(self, position: Position, error: BaseException | None) -> None:
        """`error` is None for a call that made NaN."""
        entry = calls.CallFailed(position, None if error is None else _message(error))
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
            self._write(calls.CallReturned(call.number, tuple(map(descriptions.layout, outputs))))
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
                self._write(calls.NewBackward(self._numbers[key], call.number, order, layouts))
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
    return id(error), _message(error)


def _message(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}".rstrip(": ")[:4000]
    except Exception:
        return type(error).__name__
