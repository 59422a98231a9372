"""The runner's side of a session's fork server: tasks for its children, and shared answers."""

import contextlib
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torchrepro.model.errors import StackError
from torchrepro.services import locks
from torchrepro.services.execution import cell_records, machine, turns
from torchrepro.services.execution.connection import Connection, ServerLost, session_folder
from torchrepro.services.execution.machine import Machine
from torchrepro.services.execution.supervision import Child, Limits, Transcript, Waiter
from torchrepro.services.hashing import digest
from torchrepro.services.interpreter import Interpreter
from torchrepro.shared.codec import decode, encode
from torchrepro.shared.messages import wire
from torchrepro.shared.messages.tasks import Listed, ListTask, Probed, ProbeTask, Raised

T = TypeVar("T")
DEFAULT_TIMEOUT_S = 120.0
_TRIES = 4
_CAN_FORK = sys.platform != "darwin"


class ForkServer:
    """Connects on first use. Clients of one session and interpreter share one server."""

    def __init__(self, interpreter: Interpreter, session: str) -> None:
        self.folder = session_folder(digest([session, encode(interpreter)]))
        self._interpreter = interpreter
        self._connection: Connection | None = None

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def execute(
        self,
        task: object,
        limits: Limits,
        *,
        fresh: bool,
        env: Mapping[str, str] | None = None,
        wait_for_turn: Waiter = lambda device, room: None,
    ) -> Transcript:
        """Have a child do `task`. A killed server is restarted, and the task with it."""
        for _ in range(_TRIES):
            try:
                with Child(self._connect(), fresh=fresh, env=env or {}) as child:
                    return child.run(task, limits, wait_for_turn)
            except ServerLost:
                self.close()
            except BaseException:
                self.close()  # The child's last messages would be read as the next one's.
                raise
        raise ServerLost

    def ask(self, task: object, answer: type[T], *, fresh: bool = False) -> T | Raised:
        """A child's answer to a short task, or why there is none."""
        limits = Limits(DEFAULT_TIMEOUT_S, 0.9 * turns.host().total_gib * 2**30)
        try:
            transcript = self.execute(task, limits, fresh=fresh or not _CAN_FORK)
        except ServerLost:
            return Raised("the fork server keeps dying")
        said = transcript.last(Raised) or transcript.last(answer)
        if transcript.is_done and said:
            return said
        return Raised(cell_records.how_it_died(transcript, limits)[2])

    def listing(self, task: ListTask) -> Listed | Raised:
        line = self.once(digest(encode(task)), lambda: wire.dumps(self.ask(task, Listed)).decode())
        answer: Listed | Raised = wire.loads(line.encode())
        return answer

    def machine(self) -> Machine:
        return decode(Machine, self.once("machine", lambda: encode(self._probe())))

    def new_connection(self) -> Connection:
        """One more. The first stays open too, or the server would end with each child of these."""
        if self._connection and self._connection.has_news(0):
            self.close()  # With no child of its own, the only news is the server's death.
        self._connect()
        return Connection(self._interpreter, self.folder)

    def _probe(self) -> Machine:
        present = machine.gpu_present(self._interpreter.environment().get("CUDA_VISIBLE_DEVICES"))
        task = ProbeTask(smoke_test=self._interpreter.is_built)
        found, can_fork = self.ask(task, Probed), _CAN_FORK
        if isinstance(found, Raised) or (present and not found.gpus):
            # Something that torch imports may have started CUDA, which no fork survives.
            found = self.ask(task, Probed, fresh=True)
            if isinstance(found, Raised):
                python = self._interpreter.python
                raise StackError(f"{python}: probing torch failed: {found.message}")
            can_fork = can_fork and not found.gpus
        return Machine(**vars(found), host=turns.host(), gpu_present=present, can_fork=can_fork)

    def _connect(self) -> Connection:
        if self._connection is None:
            self._connection = Connection(self._interpreter, self.folder)
        return self._connection

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """A JSON value that the session's first client to ask works out for all."""
        self._connect()
        path = self.folder / f"{name}.json"
        with locks.locked(locks.private_folder(self.folder) / f"{name}.lock"):
            with contextlib.suppress(OSError, ValueError):
                return json.loads(path.read_text())
            answer = compute()
            with contextlib.suppress(OSError):
                path.write_text(json.dumps(answer))
            return answer
