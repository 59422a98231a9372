"""Lets a checkout run with nothing installed but the dependencies."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "harness"))
pytest_plugins = ["torchrepro.plugin"]


def pytest_configure(config):
    from torchrepro.plugin import hand_out_singly

    hand_out_singly(config)
    if config.args_source is config.ArgsSource.TESTPATHS:  # The bundled cases will be collected.
        from torchrepro.plugin.suite import start_server_early

        start_server_early(config)
