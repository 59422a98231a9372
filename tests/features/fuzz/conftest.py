import signal

import pytest


@pytest.fixture(autouse=True)
def no_limit_on_a_call():
    """A trial's time limit ends its process, which here is pytest, with its first slow imports."""
    before = signal.signal(signal.SIGPROF, lambda *_: None)
    yield
    signal.signal(signal.SIGPROF, before)
