"""What `generate` and `compare` add to loading a full-size SDXL folder, written here with random weights."""

import gc
import json
import string
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from PIL import Image
from tabulate import tabulate

import expsamplers as es
from expsamplers.hosts.diffusers.loading import load_pipeline, quiet
from expsamplers.tools.fingerprint import fingerprint
from expsamplers.tools.pictures import contact_sheet, thumbnail

ROUNDS = 3
SDXL_UNET = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}


def write_sdxl(folder: Path) -> None:
    def text_config(width: int, layers: int) -> Any:
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
        return transformers.CLIPTextConfig(**sizes, num_hidden_layers=layers, num_attention_heads=width // 64)

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    with init_empty_weights():
        networks = {
            "unet": diffusers.UNet2DConditionModel(**SDXL_UNET),
            "vae": diffusers.AutoencoderKL(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2),
            "text_encoder": transformers.CLIPTextModel(text_config(768, 12)),
            "text_encoder_2": transformers.CLIPTextModelWithProjection(text_config(1280, 32)),
        }
    for network in networks.values():
        for weight in network.half().to_empty(device="cpu").parameters():
            weight.data.view(torch.int16).random_(2**13)
    words = ["".join(word) for word in np.random.default_rng(0).choice(list(string.ascii_lowercase), (49_000, 9))]
    (folder / "vocab.json").write_text(json.dumps({word: index for index, word in enumerate(dict.fromkeys(words))}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = transformers.CLIPTokenizer.from_pretrained(folder)
    parts = {"tokenizer": tokenizer, "tokenizer_2": tokenizer, "scheduler": diffusers.EulerDiscreteScheduler()}
    diffusers.StableDiffusionXLPipeline(**networks, **parts).save_pretrained(folder, variant="fp16")


def report(folder: Path) -> Callable[[], Any]:
    """The table, JSON file, plot and sheet of a usual comparison, whose pictures are decoded already."""
    schedule = es.ContinuousVP()
    comparison = es.compare(
        es.toys.Gaussian(schedule), schedule=schedule, like=torch.zeros(8, 4, 128, 128), progress=False
    )
    picture, labels = Image.effect_mandelbrot((1024, 1024), (-2, -1, 1, 1), 50).convert("RGB"), ["row"] * 8

    def write() -> None:
        comparison.sheet = contact_sheet([thumbnail(picture) for _ in range(64)], labels)
        str(comparison), comparison.save(folder)

    return write


def copy_weights(pipe: Any) -> None:
    """Weights that need no conversion are only mapped by loading. A move to a GPU then reads them, as this does."""
    for network in (part for part in pipe.components.values() if isinstance(part, torch.nn.Module)):
        for weight in network.parameters():
            weight.data = weight.data.clone()


def stages(folder: str, dtype: torch.dtype) -> dict[str, float]:
    seconds = {}

    def timed(name: str, action: Callable[[], Any]) -> Any:
        gc.collect()
        start, result = time.perf_counter(), action()
        seconds[name] = time.perf_counter() - start
        return result

    timed("from_pretrained", partial(diffusers.DiffusionPipeline.from_pretrained, folder, variant="fp16", dtype=dtype))
    pipe = timed("Our loading", partial(load_pipeline, folder, None, None, torch.device("cpu"), dtype))
    timed("Hashing", partial(fingerprint, pipe))
    timed("attach", partial(es.attach, pipe))
    timed("The reports", report(Path(tempfile.mkdtemp(dir=Path(folder).parent))))
    if dtype == torch.float16:
        timed("Copying the weights once", partial(copy_weights, pipe))
    return seconds


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch, quiet():
        write_sdxl(folder := Path(tempfile.mkdtemp(dir=scratch)))
        for dtype in (torch.float32, torch.float16):
            rounds = [stages(str(folder), dtype) for _ in range(ROUNDS)]
            rows.append({"Seconds": dtype} | {name: median(each[name] for each in rounds) for name in rounds[0]})
    print(tabulate(rows, "keys", "github", ".3f"))


if __name__ == "__main__":
    main()
