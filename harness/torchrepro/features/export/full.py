"""A case with the worker's own source round it, so that it is run and judged exactly as a cell."""

import ast
import re
from pathlib import Path

from torchrepro.features.export import sources
from torchrepro.features.export.sources import Preamble
from torchrepro.model.running import controls
from torchrepro.services import files
from torchrepro.services.execution import compiling
from torchrepro.services.execution.runner import Job
from torchrepro.shared.codec import encode

_ENTRY = "torchrepro.worker.process.standalone"
_IMPORTER = '''\
class _Importer(importlib.abc.SourceLoader):
    """Imports the modules above as if they were files."""

    def find_spec(self, name, *_):
        is_package = any(each.startswith(name + ".") for each in _MODULES)
        if name in _MODULES:
            return importlib.util.spec_from_loader(name, self, is_package=is_package)

    def get_filename(self, name):
        return "embedded/" + name

    def get_data(self, path):
        return _MODULES[path.removeprefix("embedded/")].encode()


sys.meta_path.insert(0, _Importer())
'''


def script(job: Job, preamble: Preamble, seed: int) -> str:
    path = Path(job.case.path)
    source = files.read_source(path)
    if job.case.is_script:
        return _plain_script(source, preamble)
    case = _without_other_cases(source, job.case.name)
    modules = sources.imported_modules(f"import {_ENTRY}\n{case}", path)
    lines = [
        "from __future__ import annotations\n",
        "import importlib.abc\nimport importlib.util\nimport sys",
        *preamble.environment(compiling.SETTINGS if job.mode.compiled else None),
        "\n_MODULES = {}",
        *(f"_MODULES[{_private(k)!r}] = {_quoted(_private(v))}" for k, v in modules.items()),
        f"\n\n{_IMPORTER}",
    ]
    library = "\n".join(lines)
    rule = job.variant.control
    task = {
        "case": job.case.name,
        "variant": job.variant.name,
        "arguments": dict(job.arguments),
        "mode": encode(job.mode),
        "threads": job.variant.threads,
        "seed": seed,
        "timed": rule is not None,
        "counts_assertions": job.variant.reference is None,
        "timeout": preamble.timeout,
        "control": rule and {**encode(rule), "floors": controls.floors_of(rule)},
    }
    entries = "".join(f"        {key!r}: {value!r},\n" for key, value in task.items())
    return (
        f"{preamble.header}\n# The case starts at line {library.count(chr(10)) + 5}. "
        "What comes before it draws the inputs and judges the outputs.\n"
        f"{library}\n\n{_private(case).strip()}\n\n\n"
        f'if __name__ == "__main__":\n    from _{_ENTRY} import reproduce\n\n'
        f"    reproduce(__file__, {{\n{entries}    }})\n"
    )


def _private(source: str) -> str:
    """The embedded package is `_torchrepro`, so that an installed one never takes its place."""
    source = re.sub(r"\bimport torchrepro\b(?! as|\.)", "import _torchrepro as torchrepro", source)
    modules = r"""(?:^|(?<=from )|(?<=import ))torchrepro\b|(?<=["'])torchrepro(?=\.\w)"""
    return re.sub(modules, "_torchrepro", source)


def _quoted(source: str) -> str:
    escaped = source.replace("\\", "\\\\").replace("'''", r"\'\'\'")
    return f"'''\\\n{escaped}\n'''"


def _without_other_cases(source: str, name: str) -> str:
    """A captured file holds a whole model, of which a report should show one call."""
    tree, lines = ast.parse(source), source.split("\n")
    used = sources.names_in(tree.body) | {name}
    for node in reversed(tree.body):
        decorators = getattr(node, "decorator_list", [])
        if "case" in sources.names_in(decorators) and not sources.defined_by(node) & used:
            del lines[decorators[0].lineno - 1 : node.end_lineno]
        elif sources.is_future(node) or sources.is_main_guard(node):
            del lines[node.lineno - 1 : node.end_lineno]
    return re.sub(r"\n{4,}(?=[@\w]|\Z)", "\n\n\n", "\n".join(lines))


def _plain_script(source: str, preamble: Preamble) -> str:
    ends = [each.end_lineno or 0 for each in ast.parse(source).body if sources.is_future(each)]
    lines, at = source.split("\n"), max(ends, default=0)
    own = [*preamble.environment(), "import torch", *preamble.settings(with_attention=True)]
    return "\n".join([preamble.header, "", *lines[:at], *own, "", *lines[at:]])
