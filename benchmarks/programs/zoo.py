"""Small forms of other projects' models, each trained for a few steps and then used.

    python zoo.py KIND NAME [DEVICE]

Each prints a digest of the bits of everything that it computed.
"""

import hashlib
import os
import sys
import tempfile

import torch
from torch import nn
from torch.nn import functional as F

STEPS = 4
MOST_WEIGHTS = 30_000_000
# transformers' configurations name the same few sizes in many ways.
SIZES = {
    32: """hidden_size d_model n_embd emb_dim dim embed_dim embedding_size word_embed_proj_dim
        hidden_size_per_layer_input lru_width attention_hidden_size input_embedding_size""",
    48: """intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim dff d_inner
        ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size dim_ff
        shared_intermediate_size intermediate_size_mlp""",
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers
        num_decoder_layers num_encoder_layers num_experts_per_tok moe_topk""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads num_experts
        decoder_attention_heads num_key_value_heads num_local_experts n_routed_experts
        num_encoder_attention_heads num_decoder_attention_heads attention_heads""",
    8: """head_dim d_kv d_head kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim rotary_dim
        kv_lora_rank q_lora_rank state_size dim_head mamba_n_heads mamba_d_head mamba_d_state
        mamba_chunk_size chunk_size""",
    1: "n_group topk_group first_k_dense_replace pad_token_id",
    99: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input",
    3: "bos_token_id eos_token_id decoder_start_token_id forced_eos_token_id",
}
TIMM = """resnet10t resnext26ts seresnet18 densenet121 efficientnet_b0 mobilenetv2_035 regnetx_002
    mobilenetv3_small_050 mobilenetv4_conv_small_035 convnext_atto convnextv2_atto ghostnet_050
    vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 swin_tiny_patch4_window7_224 levit_128s
    mobilevit_xxs edgenext_xx_small poolformer_s12 xcit_nano_12_p16_224 pvt_v2_b0 mixer_s32_224
    resmlp_12_224 nf_regnet_b0 rexnet_100 dla34 repvgg_a0 fastvit_t8 efficientvit_b0 coat_lite_tiny
    eva02_tiny_patch14_224 maxvit_pico_rw_256 hrnet_w18_small lcnet_035"""
PADDED = "llama gpt2 qwen2 qwen3 mistral gemma2 phi3 gpt_neox opt falcon mixtral doge inkling_text"


def show(name, *tensors):
    digest = hashlib.sha256()
    for each in tensors:
        each = each.full_tensor() if hasattr(each, "full_tensor") else each
        digest.update(each.detach().cpu().reshape(-1).clone().view(torch.uint8).numpy().tobytes())
    if os.environ.get("RANK", "0") == "0":
        print("bits of", name, digest.hexdigest()[:16], flush=True)


def train(model, loss_of):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    for step in range(STEPS):
        loss = loss_of(step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        show("a loss", loss)
    show("the weights", *model.parameters())


def smaller(usual):
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in usual}
    if "qk_rope_head_dim" in sizes:
        sizes.pop("head_dim", None)
    for key, value in usual.items():
        if isinstance(value, list) and len(value) == usual.get("num_hidden_layers"):
            sizes[key] = [value[0], value[-1]]
        elif isinstance(value, dict) and "model_type" in value:
            sizes[key] = {**value, **smaller(value)}
    if usual.get("is_encoder_decoder"):
        sizes["decoder_start_token_id"] = 3
    return sizes


def small(name):
    import transformers

    usual = transformers.AutoConfig.for_model(name).to_dict()
    return transformers.AutoConfig.for_model(name, **smaller(usual))


def language_model(name, device, kind="AutoModelForCausalLM"):
    import transformers

    build, config = getattr(transformers, kind).from_config, small(name)
    with torch.device("meta"):
        if sum(each.numel() for each in build(config).parameters()) > MOST_WEIGHTS:
            raise ValueError(f"{name} does not build small")
    return build(config).to(device)


def causal(name, device, kind="AutoModelForCausalLM"):
    model = language_model(name, device, kind).train()
    tokens = torch.randint(5, 99, (STEPS, 2, 12), device=device)
    mask = torch.ones_like(tokens[0])
    mask[0, :3] = 0
    train(model, lambda at: model(tokens[at], attention_mask=mask, labels=tokens[at]).loss)
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    show("the text", model.eval().generate(tokens[0], attention_mask=mask, **options))


def padded(name, device):
    """In bfloat16, with a loss that leaves the left padding out."""
    model = language_model(name, device).bfloat16().train()
    tokens = torch.randint(5, 99, (STEPS, 2, 24), device=device)
    mask, labels = torch.ones_like(tokens[0]), tokens.clone()
    mask[0, :5], labels[:, 0, :6] = 0, -100
    train(model, lambda at: model(tokens[at], attention_mask=mask, labels=labels[at]).loss)
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    show("the text", model.eval().generate(tokens[0], attention_mask=mask, **options))


def seq2seq(name, device):
    causal(name, device, "AutoModelForSeq2SeqLM")


def timm(name, device):
    import timm

    model = timm.create_model(name, num_classes=5).to(device)
    usual = model.default_cfg
    shape = usual["input_size"] if usual.get("fixed_input_size") else (3, 64, 64)
    images = torch.randn(STEPS, 2, *shape, device=device)
    labels = torch.tensor([1, 3], device=device)
    train(model, lambda at: F.cross_entropy(model(images[at]), labels))
    with torch.inference_mode():
        show("the logits", model.eval()(images[0]))


def whisper(_, device):
    import transformers

    config = small("whisper")
    config.update({"max_source_positions": 20, "suppress_tokens": None})
    config.begin_suppress_tokens = None
    model = transformers.WhisperForConditionalGeneration(config).to(device)
    sound, labels = torch.randn(2, 80, 40, device=device), torch.randint(5, 99, (2, 6)).to(device)
    train(model, lambda _: model(sound, labels=labels).loss)
    show("the text", model.eval().generate(sound, max_new_tokens=5))


def diffusers(_, device):
    import diffusers

    unet = diffusers.UNet2DModel(
        16,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).to(device)
    pipeline.set_progress_bar_config(disable=True)
    show("the image", torch.from_numpy(pipeline(num_inference_steps=5, output_type="np").images))


def peft(loop, device):
    import accelerate
    import peft
    import transformers

    adapters = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.1)
    model = peft.get_peft_model(language_model("llama", device), adapters)
    rows = [dict.fromkeys(["input_ids", "labels"], row) for row in torch.randint(99, (16, 10))]
    if loop == "accelerate":
        accelerator = accelerate.Accelerator(cpu=device == "cpu", gradient_accumulation_steps=2)
        parts = (model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(rows, 2))
        model, optimizer, batches = accelerator.prepare(*parts)
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
    else:
        with tempfile.TemporaryDirectory() as folder:
            options = transformers.TrainingArguments(
                folder,
                max_steps=STEPS,
                per_device_train_batch_size=2,
                gradient_checkpointing=True,
                dataloader_num_workers=1,
                use_cpu=device == "cpu",
                disable_tqdm=True,
            )
            trainer = transformers.Trainer(model, options, train_dataset=rows)
            trainer.remove_callback(transformers.PrinterCallback)  # It prints how long it took.
            trainer.train()
    show("the weights", *model.parameters())


def lightning(precision, device):
    import lightning
    from lightning.pytorch.demos.boring_classes import BoringModel

    model = BoringModel()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator=device, max_steps=STEPS, precision=precision, **quiet).fit(model)
    show("the weights", *model.parameters())


def layers():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))


def torchao(config, device):
    from torchao import quantization

    model, x = layers().to(device), torch.randn(STEPS, 24, 32, device=device)
    quantization.quantize_(model, getattr(quantization, config)())
    with torch.no_grad():
        show("the outputs", *map(model.to(device), x))


def ranks(style, device):
    from torch import distributed
    from torch.distributed import fsdp
    from torch.distributed.tensor import parallel

    distributed.init_process_group("gloo")
    mesh, model = distributed.init_device_mesh(device, (2,)), layers().to(device)
    if style == "fsdp2":
        for each in (model[0], model):
            fsdp.fully_shard(each, mesh=mesh)
    else:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh, plan)
    x = torch.randn(STEPS, 4, 32, device=device)
    train(model, lambda at: model(x[at]).square().mean())
    distributed.destroy_process_group()


def main(kind, name, device="cpu"):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(device != "cpu", warn_only=True)
    torch.manual_seed(0)
    globals()[kind](name, device)


if __name__ == "__main__":
    main(*sys.argv[1:])
