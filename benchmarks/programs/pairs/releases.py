"""Programs whose numbers changed from one release of a library to the next.

    python releases.py NAME [--plain]

Those of Liger need TRITON_INTERPRET=1 on a CPU, and with --plain use torch in its place.

| NAME | Changes in |
| --- | --- |
| gemma | transformers 4.39.0 |
| accumulation | transformers 4.46.1 |
| lora | transformers 5.10.1 |
| rotary | liger-kernel 0.5.3 |
| token_losses | liger-kernel 0.5.9 |
"""

import sys
import tempfile
import zlib

import torch
from torch import nn
from torch.nn import functional as F

IS_PLAIN = "--plain" in sys.argv
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 100}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}


def loaded(model):
    """As from a checkpoint, since releases draw their first weights in other ways."""
    for name, each in model.named_parameters():
        own = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        each.data = torch.randn(each.shape, generator=own) * (0.2 if each.dim() > 1 else 0.1) + (
            "norm" in name
        )
    return model


def language_model(kind, **options):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def examples():
    own = torch.Generator().manual_seed(0)
    for length in torch.randint(3, 17, (8,), generator=own):
        mask = (torch.arange(16) < length).long()
        tokens = torch.randint(1, 100, (16,), generator=own) * mask
        yield {"input_ids": tokens, "attention_mask": mask, "labels": tokens - 100 * (1 - mask)}


def by_trainer(model):
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
        options |= {"max_steps": 1, "save_strategy": "no", "report_to": []}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, **options)
        torch.manual_seed(0)
        trainer = transformers.Trainer(loaded(model), arguments, train_dataset=list(examples()))
        trainer._get_train_sampler = lambda *_: range(8)
        trainer.train()


def once(model):
    loaded(model)(**torch.utils.data.default_collate(list(examples()))).loss.backward()


def with_lora(model):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(model, config)


class Rotary(nn.Module):
    def forward(self, x, angles):
        cos, sin = angles.cos(), angles.sin()
        if IS_PLAIN:
            first, second = x.chunk(2, -1)
            return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
        from liger_kernel.ops.rope import LigerRopeFunction

        return LigerRopeFunction.apply(x.clone(), x.clone(), cos, sin)[0]


class TokenLosses(nn.Module):
    def forward(self, logits, labels):
        if IS_PLAIN:
            return F.cross_entropy(logits, labels, reduction="none")
        from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

        arguments = (logits.clone(), labels, None, -100, 0.0, 0.0, "none")
        return LigerCrossEntropyFunction.apply(*arguments)[0]


class Fused(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.project, self.layer = nn.Linear(16, 16), layer

    def forward(self, x, other):
        return self.layer(self.project(x), other)


def fused(layer, shape, other):
    y = Fused(layer)(torch.randn(shape), other)
    (y * torch.rand(y.shape)).square().sum().backward()


PROGRAMS = {
    "accumulation": lambda: by_trainer(language_model("llama")),
    "lora": lambda: by_trainer(with_lora(language_model("llama"))),
    "gemma": lambda: once(language_model("gemma", hidden_act="gelu")),
    "rotary": lambda: fused(Rotary(), (2, 2, 8, 16), torch.randn(2, 8, 8).repeat(1, 1, 2)),
    "token_losses": lambda: fused(TokenLosses(), (32, 16), torch.randint(16, (32,))),
}
torch.manual_seed(0)
PROGRAMS[sys.argv[1]]()
