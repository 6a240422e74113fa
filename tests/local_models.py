"""Tiny pipelines saved to folders, as users' models are."""

import json
import string

import torch
import transformers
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
    BUILDERS["ddpm"]()[0].save_pretrained(folder)
    return folder
