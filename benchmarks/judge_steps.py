"""Healthy steps for measuring the judge: torch.nn's modules, the optimizers and whole models.

Each is a case function that also takes `dtype`. None says anything of tolerance.
"""

from __future__ import annotations

import functools
import importlib.util

import torch
from torch import nn

VECTORS, SEQUENCES, IMAGES, VOLUMES = (64, 96), (8, 16, 48), (4, 16, 24, 24), (2, 16, 8, 10, 10)
BY_RANK = {"1d": SEQUENCES, "2d": IMAGES, "3d": VOLUMES}
ACTIVATIONS = """CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid
    Mish PReLU ReLU ReLU6 SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink""".split()  # noqa: SIM905
RANKED = {
    "Conv": (16, 24, 3),
    "ConvTranspose": (16, 8, 3, 2),
    "BatchNorm": (16,),
    "InstanceNorm": (16, 1e-5, 0.1, True),
    "MaxPool": (3, 2),
    "AvgPool": (3, 2),
    "AdaptiveAvgPool": (3,),
    "AdaptiveMaxPool": (3,),
    "LPPool": (2, 2),
    "ReflectionPad": (2,),
    "ReplicationPad": (2,),
    "CircularPad": (2,),
}
MODULES = {
    **{name: (getattr(nn, name), VECTORS) for name in ACTIVATIONS},
    **{
        name + rank: (functools.partial(getattr(nn, name + rank), *arguments), shape)
        for name, arguments in RANKED.items()
        for rank, shape in BY_RANK.items()
        if hasattr(nn, name + rank)
    },
    **{
        f"Upsample_{mode}": (functools.partial(nn.Upsample, None, 1.5, mode), shape)
        for mode, shape in [
            ("nearest", IMAGES),
            ("linear", SEQUENCES),
            ("bilinear", IMAGES),
            ("bicubic", IMAGES),
            ("trilinear", VOLUMES),
        ]
    },
    **{
        f"{kind}Conv{rank}": (
            functools.partial(getattr(nn, f"Conv{rank}"), 16, 32, **options),
            shape,
        )
        for kind, options in [
            ("Pointwise", {"kernel_size": 1}),
            ("Strided", {"kernel_size": 3, "stride": 2, "padding": 1}),
            ("Grouped", {"kernel_size": 3, "groups": 4}),
            ("Reflecting", {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"}),
        ]
        for rank, shape in BY_RANK.items()
    },
    "Linear": (lambda: nn.Linear(96, 80), VECTORS),
    "Bilinear": (lambda: nn.Bilinear(24, 24, 8), (32, 24), (32, 24)),
    "Softmax": (lambda: nn.Softmax(-1), VECTORS),
    "Softmin": (lambda: nn.Softmin(-1), VECTORS),
    "LogSoftmax": (lambda: nn.LogSoftmax(-1), VECTORS),
    "Softmax2d": (nn.Softmax2d, IMAGES),
    "Threshold": (lambda: nn.Threshold(0.1, 2.0), VECTORS),
    "LayerNorm": (lambda: nn.LayerNorm(48), SEQUENCES),
    "RMSNorm": (lambda: nn.RMSNorm(48), SEQUENCES),
    "GroupNorm": (lambda: nn.GroupNorm(4, 16), IMAGES),
    "LocalResponseNorm": (lambda: nn.LocalResponseNorm(3), SEQUENCES),
    "DepthwiseConv2d": (lambda: nn.Conv2d(16, 16, 5, padding=2, groups=16), IMAGES),
    "DilatedConv2d": (lambda: nn.Conv2d(16, 16, 3, dilation=2), IMAGES),
    "WeightNorm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(96, 32)), VECTORS),
    "SpectralNorm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(96, 32)), VECTORS),
    "PixelShuffle": (lambda: nn.PixelShuffle(2), IMAGES),
    "Unfold": (lambda: nn.Unfold(3), IMAGES),
    "Fold": (lambda: nn.Fold((7, 9), 2), SEQUENCES),
    "CosineSimilarity": (nn.CosineSimilarity, VECTORS, VECTORS),
    "PairwiseDistance": (nn.PairwiseDistance, VECTORS, VECTORS),
    "RNN": (lambda: nn.RNN(48, 32), SEQUENCES),
    "RNN_relu": (lambda: nn.RNN(48, 32, nonlinearity="relu"), SEQUENCES),
    "GRU": (lambda: nn.GRU(48, 32), SEQUENCES),
    "LSTM": (lambda: nn.LSTM(48, 32), SEQUENCES),
    "BidirectionalLSTM": (lambda: nn.LSTM(48, 16, 2, bidirectional=True), (4, 16, 48)),
    "RNNCell": (lambda: nn.RNNCell(96, 32), VECTORS),
    "GRUCell": (lambda: nn.GRUCell(96, 32), VECTORS),
    "LSTMCell": (lambda: nn.LSTMCell(96, 32), VECTORS),
    "MultiheadAttention": (lambda: nn.MultiheadAttention(48, 3), *[SEQUENCES] * 3),
    "TransformerEncoderLayer": (lambda: nn.TransformerEncoderLayer(48, 3, 96, 0.0), SEQUENCES),
    "TransformerDecoderLayer": (
        lambda: nn.TransformerDecoderLayer(48, 3, 96, 0.0),
        *[SEQUENCES] * 2,
    ),
    "Transformer": (lambda: nn.Transformer(48, 3, 1, 1, 96, 0.0), *[SEQUENCES] * 2),
    "TripletMarginLoss": (nn.TripletMarginLoss, *[VECTORS] * 3),
}
LOSSES = {
    "numbers": "MSELoss L1Loss SmoothL1Loss HuberLoss",
    "shares": "BCEWithLogitsLoss MultiLabelSoftMarginLoss PoissonNLLLoss",
    "signs": "SoftMarginLoss HingeEmbeddingLoss",
    "classes": "CrossEntropyLoss NLLLoss",
}
OPTIMIZERS = {
    **{
        name: getattr(torch.optim, name)
        for name in "Adadelta Adagrad Adam AdamW Adamax ASGD NAdam RAdam RMSprop Rprop".split()  # noqa: SIM905
    },
    "SGD": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, nesterov=True),
    "AdamW_foreach": functools.partial(torch.optim.AdamW, foreach=True),
    "AdamW_fused": functools.partial(torch.optim.AdamW, fused=True),
}
_TEXT = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_WIDE = {**_TEXT, "intermediate_size": 64}
_GROUPED = {**_WIDE, "num_key_value_heads": 1, "pad_token_id": 0}
TRANSFORMERS = {
    "gpt2": _TEXT,
    "bert": _WIDE,
    "roberta": _WIDE,
    "electra": _WIDE,
    "gpt_neox": _WIDE,
    "bloom": _TEXT,
    "opt": {**_TEXT, "ffn_dim": 64, "word_embed_proj_dim": 32},
    "llama": _GROUPED,
    "mistral": _GROUPED,
    "qwen2": _GROUPED,
    "gemma": {**_GROUPED, "head_dim": 16},
    "phi": _WIDE,
}


def _torchvision():
    from torchvision import models, ops
    from torchvision.models import convnext, swin_transformer

    return {
        "squeezenet1_1": lambda: models.squeezenet1_1(num_classes=10, dropout=0),
        "shufflenet_v2": lambda: models.shufflenet_v2_x0_5(num_classes=10),
        "mobilenet_v2": lambda: models.mobilenet_v2(num_classes=10, width_mult=0.25, dropout=0),
        "densenet": lambda: models.DenseNet(8, (2, 2, 2), 16, num_classes=10),
        "convnext": lambda: models.ConvNeXt(
            [convnext.CNBlockConfig(16, 32, 1), convnext.CNBlockConfig(32, None, 2)], 0, 1.0, 10
        ),
        "swin": lambda: swin_transformer.SwinTransformer(
            [4, 4], 16, [2, 2], [2, 2], [4, 4], stochastic_depth_prob=0, num_classes=10
        ),
        "resnet_stem_and_block": lambda: nn.Sequential(
            ops.Conv2dNormActivation(3, 32, 7, 2),
            nn.MaxPool2d(3, 2),
            models.resnet.Bottleneck(32, 8),
            ops.SqueezeExcitation(32, 8),
        ),
    }


def _with_gradients(make, y, module, inputs):
    y = y[0] if isinstance(y, tuple) else y
    return {"y": y, **make.grads(y, {**inputs, **dict(module.named_parameters())})}


def module_step(name, make, dtype):
    build, *shapes = MODULES[name]
    module = make.module(build(), dtype)
    inputs = {f"x{n}": make.randn(s, dtype=dtype, requires_grad=True) for n, s in enumerate(shapes)}
    return lambda: _with_gradients(make, module(*inputs.values()), module, inputs)


def loss_step(name, targets, make, dtype):
    loss, x = getattr(nn, name)(), make.randn(VECTORS, dtype=dtype, requires_grad=True)
    target = {
        "numbers": make.randn(VECTORS, dtype=dtype),
        "shares": make.rand(VECTORS, dtype=dtype),
        "signs": make.randn(VECTORS, dtype=dtype).sign(),
        "classes": make.randint(VECTORS[1], VECTORS[:1]),
    }[targets]
    return lambda: _with_gradients(make, loss(x, target), loss, {"x": x})


def _autocast(make, dtype):
    return make.autocast(None if dtype is torch.float32 else dtype)


def optimizer_step(name, make, dtype):
    net = make.module(nn.Sequential(nn.Linear(96, 48), nn.Tanh(), nn.Linear(48, 16)))
    x, target = make.randn(VECTORS), make.randn(VECTORS[0], 16)
    optimizer = OPTIMIZERS[name](net.parameters())

    def step():
        for _ in range(2):
            optimizer.zero_grad()
            with _autocast(make, dtype):
                loss = nn.functional.mse_loss(net(x), target)
            loss.backward()
            optimizer.step()
        return {name: each.detach() for name, each in net.named_parameters()}

    return step


def vision_step(name, make, dtype):
    model, x = make.module(_torchvision()[name]()), make.randn(4, 3, 64, 64)

    def step():
        with _autocast(make, dtype):
            y = model(x)
        return _with_gradients(make, y, model, {})

    return step


def transformers_step(name, make, dtype):
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model(name, **TRANSFORMERS[name])
    model = make.module(transformers.AutoModel.from_config(config)).eval()
    tokens = make.randint(3, 128, (2, 16))

    def step():
        with _autocast(make, dtype):
            y = model(tokens).last_hidden_state
        return _with_gradients(make, y, model, {})

    return step


def steps():
    """Each step by name. Those of a package that is not installed are left out."""
    partial = functools.partial
    found = {f"nn.{name}": partial(module_step, name) for name in MODULES}
    for targets, names in LOSSES.items():
        found |= {f"nn.{name}": partial(loss_step, name, targets) for name in names.split()}
    found |= {f"optim.{name}": partial(optimizer_step, name) for name in OPTIMIZERS}
    if importlib.util.find_spec("torchvision"):
        found |= {f"torchvision.{name}": partial(vision_step, name) for name in _torchvision()}
    if importlib.util.find_spec("transformers"):
        found |= {f"transformers.{n}": partial(transformers_step, n) for n in TRANSFORMERS}
    return found
