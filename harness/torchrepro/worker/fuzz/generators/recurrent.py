"""RNN, GRU and LSTM layers, through the functions that `torch.nn` calls, and their cells."""

from __future__ import annotations

from torchrepro.shared.calls.description import Call, Layout
from torchrepro.worker.fuzz.sampler import CallSampler, generates

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_MOST_STEPS = 17


@generates("lstm", weight=6)
@generates("gru", "rnn_tanh", "rnn_relu", weight=2)
def layer(name: str, draw: CallSampler) -> Call:
    batch, inputs, hidden = draw.size(), draw.size(1), draw.size(1)
    steps, layers, directions = draw.one(1, 1, 2, 3, 5), draw.one(1, 1, 2), draw.one(1, 1, 2)
    if layers * directions == 1 and draw.chance(0.1):
        steps = _MOST_STEPS
    has_biases, batch_first = draw.chance(0.7), draw.chance()
    projects = name == "lstm" and hidden > 1 and draw.chance(0.15)
    shown = draw.rng.randrange(1, hidden) if projects else hidden
    draw.work(steps * batch * layers * directions * _GATES[name] * hidden * (inputs + hidden))
    weights = []
    for width in [inputs] * directions + [shown * directions] * directions * (layers - 1):
        weights += _weights(draw, name, width, shown, hidden)[: 4 if has_biases else 2]
        weights += [draw.tensor(shown, hidden, within=_spread(hidden))] if projects else []
    state = [draw.tensor(layers * directions, batch, size) for size in (shown, hidden)]
    return draw.call(
        f"torch.{name}",
        input=draw.tensor(*([batch, steps] if batch_first else [steps, batch]), inputs),
        hx=state if name == "lstm" else state[0],
        params=weights,
        has_biases=has_biases,
        num_layers=layers,
        dropout=0.0,
        train=draw.chance(0.8),
        bidirectional=directions == 2,
        batch_first=batch_first,
    )


@generates(*(f"{name}_cell" for name in _GATES), weight=1)
def cell(name: str, draw: CallSampler) -> Call:
    batch, inputs, hidden = draw.size(), draw.size(1), draw.size(1)
    draw.work(4 * batch * hidden * (inputs + hidden))
    weights = _weights(draw, name.removesuffix("_cell"), inputs, hidden, hidden)
    state = draw.tensor(batch, hidden)
    return draw.call(
        f"torch.{name}",
        input=draw.tensor(batch, inputs),
        hx=[state, state] if name == "lstm_cell" else state,
        **dict(zip(("w_ih", "w_hh", "b_ih", "b_hh"), weights[: draw.one(2, 4, 4)])),
    )


def _weights(draw: CallSampler, kind: str, inputs: int, shown: int, hidden: int) -> list[Layout]:
    rows = _GATES[kind] * hidden
    shapes = ([rows, inputs], [rows, shown], [rows], [rows])
    return [draw.tensor(*shape, within=_spread(max(inputs, hidden))) for shape in shapes]


def _spread(width: int) -> tuple[float, float]:
    bound = round(width**-0.5, 3)
    return -bound, bound
