"""Tiny pipelines saved to folders, as users' models are."""

import json
import re
import string

import diffusers
import torch
import transformers
from safetensors.torch import save_file
from tiny_pipelines import BUILDERS, WIDTH


def text_pipeline(folder):
    """Stable Diffusion with a tokenizer of single letters."""
    folder.mkdir(parents=True, exist_ok=True)
    tokens = [
        "<|startoftext|>",
        "<|endoftext|>",
        *string.ascii_lowercase,
        *(f"{c}</w>" for c in string.ascii_lowercase),
    ]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    pipe, _ = BUILDERS["sd"]()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        sizes = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.CLIPTextConfig(vocab_size=len(tokens), bos_token_id=0, eos_token_id=1, **sizes)
        pipe.register_modules(text_encoder=transformers.CLIPTextModel(config))
    pipe.register_modules(tokenizer=transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=77))
    pipe.save_pretrained(folder / "model")
    return folder / "model"


def image_pipeline(folder):
    torch.manual_seed(0)
    BUILDERS["ddpm"]()[0].save_pretrained(folder)
    return folder


_UNET_NAMES = [
    (r"^time_embedding\.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
    (r"^conv_in", "input_blocks.0.0"),
    (r"^conv_norm_out", "out.0"),
    (r"^conv_out", "out.2"),
    (r"^down_blocks\.0\.downsamplers\.0\.conv", "input_blocks.2.0.op"),
    (r"^down_blocks\.(\d)\.(\w+)\.0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{int(m[2] == 'attentions')}"),
    (r"^mid_block\.(\w+)\.(\d)", lambda m: f"middle_block.{1 if m[1] == 'attentions' else 2 * int(m[2])}"),
    (r"^up_blocks\.0\.upsamplers\.0", "output_blocks.1.2"),
    (
        r"^up_blocks\.(\d)\.(\w+)\.(\d)",
        lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2] == 'attentions')}",
    ),
    (r"(?<=k\.\d)\.norm1|(?<=s\.\d\.0)\.norm1", lambda m: ".in_layers.0"),
    (r"(?<=k\.\d)\.norm2|(?<=s\.\d\.0)\.norm2", lambda m: ".out_layers.0"),
    (r"conv1", "in_layers.2"),
    (r"conv2", "out_layers.3"),
    (r"time_emb_proj", "emb_layers.1"),
    (r"conv_shortcut", "skip_connection"),
]
_VAE_NAMES = [
    (r"conv_norm_out", "norm_out"),
    (r"down_blocks\.(\d)", r"down.\1"),
    (r"up_blocks\.(\d)", lambda m: f"up.{1 - int(m[1])}"),
    (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
    (r"mid_block\.attentions\.0", "mid.attn_1"),
    (r"resnets", "block"),
    (r"(down|up)samplers\.0", r"\1sample"),
    (r"group_norm", "norm"),
    (r"to_out\.0", "proj_out"),
    (r"to_([qkv])", r"\1"),
]


def single_file(folder, path, *marks, metadata=None, network_only=False):
    """The tiny Stable Diffusion pipeline in `folder`, as one checkpoint with the original names."""
    pipe, tensors = diffusers.DiffusionPipeline.from_pretrained(folder), {mark: torch.zeros(0) for mark in marks}
    parts = [
        ("model.diffusion_model.", pipe.unet, _UNET_NAMES),
        ("first_stage_model.", pipe.vae, _VAE_NAMES),
        ("cond_stage_model.transformer.text_model.", pipe.text_encoder, [(r"^text_model\.", "")]),
    ]
    for prefix, network, renamings in parts[: 1 if network_only else None]:
        for name, tensor in network.state_dict().items():
            for pattern, replacement in renamings:
                name = re.sub(pattern, replacement, name)
            tensors[prefix + name] = tensor
    save_file(tensors, path, metadata)
    return path


def lora_file(path, layer="unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_v"):
    """Adds 0.2 to each weight of one layer."""
    save_file({f"{layer}.lora_A.weight": torch.ones(2, 16), f"{layer}.lora_B.weight": torch.full((16, 2), 0.1)}, path)
    return path
