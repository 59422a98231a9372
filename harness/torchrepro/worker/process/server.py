"""The fork server: imports torch once, then forks a child for each request.

It touches neither CUDA nor a thread pool, as a fork survives neither. It lives while any
client is connected, and a client that goes away takes its child with it.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import selectors
import shutil
import signal
import socket
import sys
import traceback
from typing import NoReturn

from torchrepro.shared import codec, folder_view
from torchrepro.shared.messages import wire
from torchrepro.shared.messages.server import COMPILES_ON, Exited, Ready, Spawn, Started
from torchrepro.worker.process import descendants

# torch imports these on first use, which would cost seconds in every child.
_LAZY_IMPORTS = ("torch._dynamo", "torch.fx.experimental.symbolic_shapes")
_BOOT = os.path.join(os.path.dirname(os.path.dirname(__file__)), "boot.py")


def main(listener: str, folder: str) -> None:
    gc.disable()  # Importing torch makes many objects and little garbage.
    try:
        import torch

        if not hasattr(torch, "Tensor"):
            raise ImportError("No module named 'torch', only a folder of that name")
    except Exception as error:
        sys.exit(f"torch does not import: {type(error).__name__}: {error}")
    compiles_on = os.environ.pop(COMPILES_ON, None)
    preload(compiles_on)
    can_fork = not compiles_on or _a_fork_works(compiles_on)
    try:
        Server(socket.socket(fileno=int(listener)), can_fork=can_fork).serve()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def preload(compiles_on: str | None = None) -> None:
    # With this set, asking whether CUDA is there does not start it.
    switch = "PYTORCH_NVML_BASED_CUDA_CHECK"
    was_set = switch in os.environ
    os.environ.setdefault(switch, "1")
    for name in _LAZY_IMPORTS:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    with contextlib.suppress(Exception):  # It registers kernels, which would end a shared process.
        importlib.import_module("torch._functorch.vmap").lazy_load_decompositions()
    from torchrepro.worker.backend import compiler, toolchain

    toolchain.find_conda()
    if compiles_on:
        compiler.warm_up(compiles_on)
    if not was_set:
        del os.environ[switch]
    # Older torch remembers the count, but each child is shown one GPU or none.
    getattr(sys.modules["torch"].cuda.device_count, "cache_clear", lambda: None)()
    importlib.import_module("torchrepro.worker.process.child")
    gc.freeze()
    gc.enable()


def _a_fork_works(device: str) -> bool:
    """Warming the compiler up may have started CUDA, or autograd's threads."""
    if not (pid := os.fork()):
        try:
            sys.modules["torch"].ones((), device=device, requires_grad=True).neg().backward()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


class Server:
    def __init__(self, listener: socket.socket, *, can_fork: bool = True) -> None:
        self._can_fork = can_fork
        self._listener = listener
        self._clients: set[socket.socket] = set()
        self._owners: dict[int, socket.socket] = {}
        self._wake, self._waker = socket.socketpair()
        self._selector = selectors.PollSelector()

    def serve(self) -> None:
        descendants.adopt_orphans()
        self._waker.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        self._selector.register(self._wake, selectors.EVENT_READ, self._reap)
        self._accept(self._listener)
        while self._clients or self._owners:
            for key, _ in self._selector.select():
                key.data(key.fileobj)

    def _accept(self, listener: socket.socket) -> None:
        client, _ = listener.accept()
        self._clients.add(client)
        self._selector.register(client, selectors.EVENT_READ, self._serve_client)
        self._reply(client, Ready())

    def _serve_client(self, client: socket.socket) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(client, 1 << 16, 2)
        except OSError:
            data, descriptors = b"", []
        if data:
            self._spawn(client, wire.loads(data), *descriptors)
        else:
            self._selector.unregister(client)
            self._clients.remove(client)
            client.close()
            for pid, owner in self._owners.items():
                if owner is client:
                    descendants.kill(pid)
        for descriptor in descriptors:
            os.close(descriptor)

    def _spawn(self, client: socket.socket, request: Spawn, channel: int, output: int) -> None:
        pid = os.fork()
        if pid == 0:
            try:
                self._become_child(request, channel, output)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        self._owners[pid] = client
        self._reply(client, Started(pid))

    def _become_child(self, request: Spawn, channel: int, output: int) -> NoReturn:
        os.setsid()
        descendants.die_with_parent()
        descendants.adopt_orphans()
        descendants.volunteer_for_oom_kill()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for inherited in (self._listener, self._wake, self._waker, *self._clients):
            inherited.close()
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.environ.update(request.env)
        os.chdir(request.cwd)
        if view := os.environ.pop(folder_view.VARIABLE, None):
            codec.decode(folder_view.FolderView, json.loads(view)).enter()
        if request.fresh or not self._can_fork:
            os.set_inheritable(channel, True)
            os.execv(sys.executable, [sys.executable, "-u", _BOOT, "child", str(channel)])
        from torchrepro.worker.process import child

        child.work(channel)
        os._exit(0)

    def _reap(self, wake: socket.socket) -> None:
        wake.recv(1 << 16)
        for pid in list(self._owners):
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                owner = self._owners.pop(pid)
                self._kill_leftovers(pid)
                self._reply(owner, Exited(os.waitstatus_to_exitcode(status)))

    def _kill_leftovers(self, pid: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        # A live cell adopts its own orphans, so any other child is a dead cell's.
        while orphans := descendants.children() - self._owners.keys():
            for orphan in orphans:
                descendants.kill(orphan)
                os.waitpid(orphan, 0)

    def _reply(self, client: socket.socket, message: object) -> None:
        with contextlib.suppress(OSError):
            client.sendall(wire.dumps(message))
