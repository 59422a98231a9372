"""Models of transformers, PEFT and timm with random weights, trained by Trainer or by a loop."""

import argparse
import contextlib
import tempfile

import torch

parser = argparse.ArgumentParser()
for option, default in {
    **{"model": "llama", "attention": "sdpa", "device": "cpu", "side": "right", "dtype": "float32"},
    **{"batch": 8, "accumulate": 1, "updates": 3, "length": 40, "layers": 2},
}.items():
    parser.add_argument(f"--{option}", type=type(default), default=default)
for option in (
    "trainer",
    "lora",
    "liger",
    "autocast",
    "checkpoint",
    "compile",
    "generate",
    "large",
):
    parser.add_argument(f"--{option}", action="store_true")
given = parser.parse_args()
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 500}
LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
LARGE |= {"vocab_size": 128_256, "num_hidden_layers": 16, "tie_word_embeddings": True}


def language_model():
    import transformers

    sizes = {"num_hidden_layers": given.layers, "pad_token_id": 0, "num_key_value_heads": 2}
    sizes |= LARGE | {"num_key_value_heads": 8} if given.large else SMALL
    config = transformers.AutoConfig.for_model(given.model, **sizes)
    kind = "AutoModelForMaskedLM" if given.model == "bert" else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_config(config, attn_implementation=given.attention)
    if given.liger:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=model)
    if given.checkpoint:
        model.gradient_checkpointing_enable()
    if given.lora:
        import peft

        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
        model = peft.get_peft_model(model, config)
    return model


def collate(examples):
    """Each batch is padded to its own longest example."""

    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence(rows, True, value, padding_side=given.side)

    rows = [each["input_ids"] for each in examples]
    labels = [torch.cat([each.new_tensor([-100]), each[1:]]) for each in rows]
    mask = padded([torch.ones_like(each) for each in rows], 0)
    return {"input_ids": padded(rows, 0), "attention_mask": mask, "labels": padded(labels, -100)}


def by_trainer(model, examples):
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=given.batch // given.accumulate,
            gradient_accumulation_steps=given.accumulate,
            max_steps=given.updates,
            learning_rate=1e-3,
            bf16=given.autocast,
            use_cpu=given.device == "cpu",
            save_strategy="no",
            report_to=[],
        )
        transformers.Trainer(model, arguments, collate, examples).train()


def loss_of(model, examples):
    if given.model.startswith("timm/"):
        images = torch.stack([each["image"] for each in examples]).to(given.device)
        labels = torch.stack([each["input_ids"][0] % 10 for each in examples]).to(given.device)
        return torch.nn.functional.cross_entropy(model(images), labels)
    return model(**{k: v.to(given.device) for k, v in collate(examples).items()}).loss


def main():
    torch.manual_seed(0)
    lengths = torch.randint(given.length // 4, given.length, (8 * given.updates,))
    examples = [{"input_ids": torch.randint(1, 500, (each,))} for each in lengths.tolist()]
    with torch.device(given.device):
        if given.model.startswith("timm/"):
            import timm

            model = timm.create_model(given.model[5:], num_classes=10)
            size = model.pretrained_cfg["input_size"] if "vit" in given.model else (3, 64, 64)
            examples = [{**each, "image": torch.randn(size)} for each in examples]
            model.set_grad_checkpointing(given.checkpoint)
        else:
            model = language_model()
    model.to(getattr(torch, given.dtype))
    if given.trainer:
        by_trainer(model, examples)
    elif given.generate:
        batch = {k: v.to(given.device) for k, v in collate(examples).items() if k != "labels"}
        model.eval().generate(**batch, max_new_tokens=6, do_sample=False)
    else:
        by_a_loop(model, examples)


def by_a_loop(model, examples):
    model = torch.compile(model.train()) if given.compile else model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for start in range(0, len(examples), given.batch):
        autocast = torch.autocast(given.device, torch.bfloat16)
        with autocast if given.autocast else contextlib.nullcontext():
            loss = loss_of(model, examples[start : start + given.batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


main()
