"""Rewrite cases/triggers.json: the calls that each bundled fault needs.

Run this file after derive_advisories.py. It runs each variant's step on the CPU, or with no values
if the variant is large, and holds the calls of the failing variants against those of the healthy
ones. If cases are named, only those are run. With `--check` it writes nothing, and exits 1 if the
file is out of date.
"""

from __future__ import annotations

import argparse
import collections
import json
import multiprocessing
import re
import signal
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import torch
import torch._dynamo  # Once, and not in each fork.

from torchrepro.model.advisories.records import ModeFamily
from torchrepro.model.known import triggers
from torchrepro.model.known.triggers import Trigger
from torchrepro.services import advisory_files, files, known_calls
from torchrepro.shared.calls import call_changes
from torchrepro.shared.codec import encode
from torchrepro.shared.operators.table import plain_name
from torchrepro.worker.cases import loading
from torchrepro.worker.cases.make import Make
from torchrepro.worker.ops import descriptions

CASES = Path(__file__).resolve().parent.parent / "cases"
ABOUT = "Derived from the cases and their advisories by tools/derive_triggers.py. Do not edit."
LIMIT_S = 8
LEAST_POWER = 20
"""A case that is this large is taken to need its size."""
OTHER_WORDS = {
    "scaled_dot_product_attention": "sdpa attention",
    "binary_cross_entropy_with_logits": "bce",
    "ctc_loss": "ctc",
    "multi_head_attention_forward": "mha",
    "rnn_tanh": "rnn",
    "pad": "reflection_pad",
    "airy_ai": "airy",
    "bessel_j1": "bessel",
}
EVERYWHERE = """add sub mul div neg pow clone to float double half contiguous detach size dim view
    reshape getitem copy zeros ones tensor empty full requires_grad linear relu
    complex""".split()  # noqa: SIM905
COMMON = ("sum", "mean", "transpose", "dropout", "arange")
"""Nearly every compiled model has these, so alone they tell nothing."""
NOT_IN_THE_CALL = ("checkpoint_batch_norm_twice", "stft_gradient_odd_offset")
"""These make an everyday call, and their cause lies round it. Healthy programs would meet them."""


class Shapes(Make):
    """It draws no values."""

    def _draw(self, draw, shape, dtype, on_device):
        shape = shape[0] if len(shape) == 1 and not isinstance(shape[0], int) else shape
        return torch.empty(tuple(shape), dtype=dtype, device="meta")

    def autocast(self, dtype=torch.bfloat16):
        return torch.autocast("cpu", dtype or torch.bfloat16, enabled=dtype is not None)


class Recording(torch.overrides.TorchFunctionMode):
    def __init__(self, send, is_large):
        super().__init__()
        self.is_large = is_large
        self.send, self.is_compiled = send, False

    def compiler(self, function, **_):
        def enter(*_):
            self.is_compiled = True

        def leave(*_):
            self.is_compiled = False

        def run(*args, **kwargs):
            enter()
            try:
                return function(*args, **kwargs)
            finally:
                leave()

        if not isinstance(function, torch.nn.Module):
            return run
        function.register_forward_pre_hook(enter)
        function.register_forward_hook(leave)
        return function

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("create_graph") or torch.autograd.forward_ad._current_level >= 0:
            self.send(None)  # Neither `check` nor `fuzz` describes a higher derivative.
        try:
            given = torch.utils._pytree.tree_map_only(torch.Tensor, with_memory, (args, kwargs))
            has_values = not self.is_large
            call = descriptions.describe(function, *given, with_values=has_values)
            if call.tensors or self.is_compiled:
                self.send(replace(call, compiled=self.is_compiled))
        except (descriptions.NotRecordable, RuntimeError, TypeError):
            pass
        return function(*args, **kwargs)


def with_memory(tensor):
    """A tensor's layout over memory that is never touched."""
    if not tensor.is_meta:
        return tensor
    layout = descriptions.layout(tensor)
    memory = torch.empty(layout.offset + layout.span, dtype=tensor.dtype)
    view = memory.as_strided(layout.shape, layout.strides, layout.offset)
    return view.requires_grad_(tensor.requires_grad)


def record(spec, variant, pipe):
    signal.alarm(LIMIT_S)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    arguments, options = spec.variants[variant]
    is_large = options.heavy or options.memory > 2
    make = Shapes(device="meta") if is_large else Make()
    recording = Recording(pipe.send, is_large)
    make.compiler = recording.compiler
    try:
        step = spec.function(make, **arguments)
        with recording:
            step()
    except BaseException:  # The calls up to a failure are all that a failing case makes.
        return


def calls_of(spec, variant):
    """In a fork, since a case may crash."""
    near, far = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=record, args=(spec, variant, far))
    child.start()
    far.close()
    found = []
    try:
        while True:
            found.append(near.recv())
    except EOFError:
        child.join()
    return [] if None in found else found


def subject(advisory, calls, compiled):
    """The operator that the case's name or its trigger names."""
    names = {plain_name(each.name) for each in calls if each.compiled or not compiled}

    def place(name):
        words = [name, *OTHER_WORDS.get(name, "").split(), re.sub(r"[123]d$", "", name)]
        pattern = "|".join(rf"(?<![a-z]){word.replace('_', '[_ ]')}(?![a-z])" for word in words)
        texts = (advisory.case, advisory.trigger.lower())
        found = [
            (n, m.start(), -len(name)) for n, e in enumerate(texts) if (m := re.search(pattern, e))
        ]
        return min(found, default=None)

    named = [(place(name), name) for name in names - set(EVERYWHERE) if len(name) > 1]
    return min((each for each in named if each[0]), default=(None, None))[1]


def largest(calls, operator):
    own = [each for each in calls if plain_name(each.name) == operator]
    return max(own, key=lambda e: sum(each.count for each in e.tensors.values()), default=None)


def edge_of(call, healthy):
    """For each healthy call, the coarsest traits that tell the failing one from it."""
    healthy = list(healthy)
    # With no call to hold it against, an inner axis of size 1 is taken to be meant.
    edge = {e for e in triggers.sizes(call) if not healthy and re.search("has 1 at [1-9]", e)}
    for other in healthy:
        for traits in (triggers.unusual, triggers.sizes, triggers.exact):
            if own := traits(call) - traits(other):
                powers = sorted(
                    (each for each in own if triggers.power_of(each)), key=triggers.power_of
                )
                edge |= {at_least(each, other) for each in own - set(powers[1:])}
                break
    most = max(map(call_size, call_changes.layouts(call).values()), default=0)
    return edge | ({f"2^{most - 1} elements"} if most > LEAST_POWER else set())


def at_least(trait, healthy):
    """A size above the healthy variant's is taken to be one of many."""
    found = re.fullmatch(r"(\w+) has (\d+) at (\d+)", trait)
    sizes = dict(triggers.shapes_of(healthy)).get(found[1], ())[int(found[3]) :] if found else ()
    is_above = sizes and int(found[2]) > sizes[0]
    return f"{found[1]} has over {sizes[0]} at {found[3]}" if is_above else trait


def call_size(layout):
    return layout.count.bit_length() - 1


def of_case(advisory):
    spec = loading.load(str(CASES / advisory.file))[advisory.case]
    has_ranks = any(options.ranks > 1 for _, options in spec.variants.values())
    if advisory.package or has_ranks or advisory.case in NOT_IN_THE_CALL:
        return  # No single call of torch's shows such a fault.
    calls = {variant: calls_of(spec, variant) for variant in spec.variants}
    failing = collections.defaultdict(dict)
    for each in advisory.failures:
        failing[ModeFamily.of(each.mode)][each.variant] = None
    for family, variants in failing.items():
        for variant in (each for each in variants if each in calls):
            operator = subject(advisory, calls[variant], family.compiled)
            if operator is None:
                continue
            call = replace(largest(calls[variant], operator), compiled=family.compiled)
            found = Trigger(
                advisory.case, variant, *family, operator, ordered(triggers.unusual(call))
            )
            healthy = [largest(calls[each], operator) for each in calls if each not in variants]
            if family.compiled:
                spared = set().union(*map(constants, filter(None, healthy))) - constants(call)
                found = replace(found, edge=ordered(spared))
                names = {plain_name(each.name) for each in calls[variant] if each.compiled}
                if names - {*EVERYWHERE, *COMMON}:
                    yield replace(found, operators=ordered(names - set(EVERYWHERE)))
                continue
            edge = ordered(edge_of(call, filter(None, healthy)))
            yield replace(found, edge=edge, has_extreme_values=triggers.has_extreme_values(call))


def constants(call):
    plain = (each for each in call.arguments.values() if type(each) in (int, float, str))
    return set(map(triggers.without, plain))


def ordered(words):
    return tuple(sorted(words))


def derived(advisories):
    return [each for advisory in advisories for each in of_case(advisory)]


def out_of_date(advisories, names):
    """The cases whose stored triggers differ. Those that are not named are not run."""
    stored = known_calls.index()
    asked = [advisories[name] for name in names or advisories]
    changed = {*derived(asked)} ^ {each for each in stored if each.case in (names or advisories)}
    failing = {(name, seen.variant) for name, each in advisories.items() for seen in each.failures}
    gone = {each for each in stored if (each.case, each.variant) not in failing}
    return sorted({each.case for each in changed | gone})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("cases", nargs="*", metavar="CASE")
    arguments = parser.parse_args()
    names, advisories = arguments.cases, advisory_files.read(CASES / advisory_files.FILE).by_case
    if unknown := set(names) - advisories.keys():
        parser.error(f"no advisory for {', '.join(sorted(unknown))}")
    if arguments.check:
        stale = out_of_date(advisories, names)
        sys.exit(f"{known_calls.FILE} is out of date for {', '.join(stale)}" if stale else 0)
    found = []
    for name, advisory in advisories.items():
        is_kept = names and name not in names
        found += (
            [e for e in known_calls.index() if e.case == name] if is_kept else of_case(advisory)
        )
    lines = ",\n".join(f"  {json.dumps(encode(each))}" for each in found)
    text = f'{{"about": "{ABOUT}", "triggers": [\n{lines}\n]}}\n'
    files.replace_text(CASES / known_calls.FILE, text)
    print(f"{len({each.case for each in found})} of {len(advisories)} faults have a trigger")


if __name__ == "__main__":
    main()
