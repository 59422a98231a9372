"""Importing a case file, and describing its cases to the runner."""

from __future__ import annotations

import ast
import inspect
import json
import os
import sys
import types
from typing import Any

from torchrepro.shared.messages.case_info import CaseInfo, ControlInfo, VariantInfo
from torchrepro.shared.messages.tasks import Listed, ListTask
from torchrepro.worker.cases import script_checks
from torchrepro.worker.cases.spec import SPEC_ATTRIBUTE, CaseFunction, Options, Spec


def load(path: str, held: dict[int, bool] | None = None) -> dict[str, Spec]:
    """The cases that the file itself defines. Its folder and the working folder are importable.

    With `held`, each of the file's assertions records there whether it held.
    """
    sys.path[:0] = [os.path.dirname(path), os.getcwd()]
    module = types.ModuleType(os.path.splitext(os.path.basename(path))[0])
    vars(module).update({"__file__": path, script_checks.HELD: held})
    sys.modules.setdefault(module.__name__, module)
    with open(path, "rb") as file:
        tree = ast.parse(file.read(), path)
    tree = tree if held is None else script_checks.instrument(tree)
    exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    return {
        name: getattr(value, SPEC_ATTRIBUTE)
        for name, value in vars(module).items()
        if inspect.isfunction(value)
        and hasattr(value, SPEC_ATTRIBUTE)
        and not _is_imported(value, module)
    }


def _is_imported(function: Any, module: types.ModuleType) -> bool:
    """A case that another file holds is that file's. One that a helper's factory made is not."""
    home = sys.modules.get(function.__module__)
    is_elsewhere = function.__module__ != module.__name__ and home is not None
    return is_elsewhere and any(each is function for each in vars(home).values())


def defaults(function: CaseFunction) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def listing(task: ListTask) -> Listed:
    return Listed(tuple(_describe(task, name, spec) for name, spec in load(task.path).items()))


def _describe(task: ListTask, name: str, spec: Spec) -> CaseInfo:
    variants = tuple(
        _describe_variant(variant, {**defaults(spec.function), **arguments}, options)
        for variant, (arguments, options) in spec.variants.items()
    )
    return CaseInfo(
        name,
        task.path,
        task.source_hash,
        variants,
        line=inspect.unwrap(spec.function).__code__.co_firstlineno,
        trigger=" ".join((inspect.getdoc(spec.function) or "").split()),
        source=spec.source,
        symptom=spec.symptom,
        family=spec.family,
        kind=spec.kind,
        seen=bool(spec.seen),
        differs=spec.differs,
        workaround=spec.workaround,
    )


def _describe_variant(name: str, arguments: dict[str, Any], options: Options) -> VariantInfo:
    return VariantInfo(
        name,
        arguments=json.loads(json.dumps(arguments, default=_label, skipkeys=True)),
        reference="function" if callable(options.reference) else options.reference,
        fresh=bool(options.fresh or options.env),
        threads=int(options.threads),
        devices=tuple(options.devices),
        memory=options.memory,
        timeout=options.timeout,
        heavy=bool(options.heavy) and not isinstance(options.heavy, str),
        heavy_on=options.heavy if isinstance(options.heavy, str) else None,
        faults_gpu=bool(options.faults_gpu),
        min_torch=options.min_torch and str(options.min_torch),
        needs=tuple(options.needs),
        env={str(key): str(value) for key, value in options.env.items()},
        attention=options.attention,
        control=ControlInfo(**vars(options.control)) if options.control else None,
        reaches=dict(options.reaches),
        compiled=bool(options.compiled),
        isolate=bool(options.isolate) or options.ranks > 1 or "triton" in options.needs,
        ranks=options.ranks,
    )


def _label(value: object) -> str:
    """A name for an argument that JSON cannot hold, with no address in it."""
    return getattr(value, "__name__", None) or repr(value).split(" at 0x")[0][:200]
