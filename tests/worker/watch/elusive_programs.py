"""Work that can escape a watch. `mark` calls an operator that is a gap if it is seen."""

import os
import queue
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

POOL = ThreadPoolExecutor(1)
JOBS = queue.Queue()
LIBRARIES = []


def mark(name, x=None):
    import torch

    LIBRARIES.append(torch.library.Library("marks", "FRAGMENT"))
    LIBRARIES[-1].define(f"{name}(Tensor x) -> ()")
    LIBRARIES[-1].impl(name, lambda x: None, "CPU")
    getattr(torch.ops.marks, name)(torch.ones(1) if x is None else x.detach())
    return x


def serve():
    JOBS.get()()  # older thread


def threads():
    """torch is first imported by a thread that is not the main one."""
    global torch
    older = threading.Thread(target=serve)
    older.start()
    POOL.submit(int).result()
    importing = threading.Thread(target=__import__, args=["torch"])
    importing.start()
    importing.join()
    import torch

    mark("in_the_main_thread")
    POOL.submit(mark, "in_an_older_pool").result()
    JOBS.put(lambda: torch.ones(1))
    older.join()


def late_branches():
    class Model(torch.nn.Linear):
        def forward(self, x, step):
            return mark("in_a_late_branch", x) if step == 20 else super().forward(x)

    model = Model(1, 1)
    with torch.no_grad():
        for step in range(21):
            model(torch.ones(1), step)


def custom_backward():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x, double):
            return double(x)

        @staticmethod  # custom backward
        def backward(context, gradient):
            return gradient, None

    Double.apply(torch.ones(1, requires_grad=True), lambda x: x * 2).backward()


def profiled():
    with torch.profiler.profile():
        torch.ones(3).sinh()  # profiled


def children():
    """The first child is watched, if it can name the watch. Only one of the others is a gap."""
    asks = "import sys; sys.exit('torchrepro' not in sys.modules)"
    subprocess.run([sys.executable, "-c", asks], env={"PYTHONPATH": "."}, check=True)
    os.environ["PYTHONPATH"] = "."
    assert os.system(f'{sys.executable} -c "{asks}"') == 0
    subprocess.run([sys.executable, "-I", "-c", "pass"])
    subprocess.run([sys.executable, "-I", __file__])  # isolated
    headers = sysconfig.get_path("include")  # As Inductor calls its compiler.
    subprocess.run(["true", f"-I{headers}", "-I", headers, "-E", "kernel.cpp"])


def after_a_compiled_call():
    x = torch.ones(1, requires_grad=True)
    y = x * 2
    y.register_hook(lambda gradient: mark("after_a_compiled_call", gradient))
    ones = torch.ones(1)
    torch.compile(torch.neg, backend="eager")(ones)
    torch.autograd.grad(y, x, ones)


def between_graphs():
    eagerly = torch._dynamo.disable(lambda x: mark("between_graphs", x))
    torch.compile(lambda x: eagerly(x * 2) * 3, backend="eager")(torch.ones(1))  # graph break


def higher_order():
    x = torch.ones(1)
    torch.ops.higher_order.cond(x > 0, lambda a: (a + 1,), lambda a: (-a,), (x,))  # higher order


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
