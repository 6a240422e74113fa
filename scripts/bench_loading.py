"""What `generate` and `compare` add to loading a full-size SDXL folder, written here with random weights."""

import json
import string
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from bench_gpu import SDXL_UNET
from PIL import Image
from tabulate import tabulate

import expsamplers as es
from expsamplers.cli.loading import load_pipeline, quiet
from expsamplers.evaluation.fingerprint import fingerprint
from expsamplers.evaluation.pictures import contact_sheet, thumbnail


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


def main() -> None:
    rows = []

    def timed(name: str, action: Callable[[], Any]) -> Any:
        start, result = time.perf_counter(), action()
        rows.append([name, time.perf_counter() - start])
        return result

    with tempfile.TemporaryDirectory() as name, quiet():
        write_sdxl(Path(name))
        for dtype in (torch.float32, torch.float16):
            timed(
                f"{dtype}: diffusers' from_pretrained",
                lambda d=dtype: diffusers.DiffusionPipeline.from_pretrained(name, variant="fp16", dtype=d) and None,
            )
            pipe = timed(
                f"{dtype}: our loading", lambda d=dtype: load_pipeline(name, None, None, torch.device("cpu"), d)
            )
            timed(f"{dtype}: hashing", lambda p=pipe: fingerprint(p))
            timed(f"{dtype}: attach", lambda p=pipe: es.attach(p))
            del pipe
        timed("the reports", report(Path(name, "report")))
    print(tabulate(rows, ["", "Seconds"], "github", ".3f"))


if __name__ == "__main__":
    main()
