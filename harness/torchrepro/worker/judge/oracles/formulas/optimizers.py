"""The fused optimizers, as torch documents their algorithms."""

from __future__ import annotations

import torch

from torchrepro.worker.judge.calls.op_call import OpCall

Tensors = dict[str, torch.Tensor]


def compute(call: OpCall) -> None:
    overflowed, scale = call.arguments.get("found_inf"), call.arguments.get("grad_scale")
    if overflowed is not None and overflowed.item():
        return
    lists = {name: e for name, e in call.arguments.items() if isinstance(e, (list, tuple)) and e}
    for place in range(len(call.arguments["self"])):
        own = {name: each[place] for name, each in lists.items()}
        wide = {k: v.to(torch.promote_types(v.dtype, torch.float32)) for k, v in own.items()}
        changed = {} if scale is None else {"grads": wide["grads"] / scale}
        gradient = changed.get("grads", wide["grads"])
        wide["grads"] = -gradient if call.arguments["maximize"] else gradient
        for name, value in {**changed, **_UPDATES[call.name](call, wide)}.items():
            own[name].copy_(value)


def _decayed(call: OpCall, own: Tensors) -> torch.Tensor:
    decay = call.arguments["weight_decay"]
    return own["grads"] + decay * own["self"] if decay else own["grads"]


def _adam(call: OpCall, own: Tensors) -> Tensors:
    given = call.arguments
    rate, first, second = (float(given[name]) for name in ("lr", "beta1", "beta2"))
    weight, gradient = own["self"], own["grads"]
    if call.name == "_fused_adamw":
        weight = weight * (1 - rate * given["weight_decay"])
    else:
        gradient = _decayed(call, own)
    mean = first * own["exp_avgs"] + (1 - first) * gradient
    square = second * own["exp_avg_sqs"] + (1 - second) * gradient * gradient
    changed = {"exp_avgs": mean, "exp_avg_sqs": square}
    if given["amsgrad"]:
        square = changed["max_exp_avg_sqs"] = torch.maximum(own["max_exp_avg_sqs"], square)
    count = own["state_steps"].item()
    divisor = (square / (1 - second**count)).sqrt() + given["eps"]
    return {**changed, "self": weight - rate / (1 - first**count) * mean / divisor}


def _sgd(call: OpCall, own: Tensors) -> Tensors:
    given, gradient, changed = call.arguments, _decayed(call, own), {}
    if "momentum_buffer_list" in own:
        velocity = gradient
        if not given["is_first_step"]:
            kept = given["momentum"] * own["momentum_buffer_list"]
            velocity = kept + (1 - given["dampening"]) * gradient
        changed["momentum_buffer_list"] = velocity
        gradient = gradient + given["momentum"] * velocity if given["nesterov"] else velocity
    return {"self": own["self"] - float(given["lr"]) * gradient, **changed}


def _adagrad(call: OpCall, own: Tensors) -> Tensors:
    given, gradient = call.arguments, _decayed(call, own)
    rate = float(given["lr"]) / (1 + (own["state_steps"].item() - 1) * given["lr_decay"])
    total = own["state_sums"] + gradient * gradient
    weight = own["self"] - rate * gradient / (total.sqrt() + given["eps"])
    return {"state_sums": total, "self": weight}


_UPDATES = {
    "_fused_adam": _adam,
    "_fused_adamw": _adam,
    "_fused_sgd": _sgd,
    "_fused_adagrad": _adagrad,
}
"""Each gets one parameter's tensors, and returns the new values of those it changes."""
