"""Loading a pipeline from the Hub, a folder or a single file, with any LoRAs, through diffusers' own loaders."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub
import torch
from diffusers import DiffusionPipeline
from diffusers.loaders.single_file_utils import fetch_diffusers_config, load_single_file_checkpoint
from diffusers.utils import logging as diffusers_logging
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.utils import enable_progress_bars
from transformers.utils import logging as transformers_logging


@contextmanager
def quiet() -> Iterator[None]:
    """Loading is chatty, and an error should stand alone."""
    levels = {library: library.get_verbosity() for library in (diffusers_logging, transformers_logging)}
    for library in levels:
        library.set_verbosity(library.CRITICAL)
    diffusers_logging.disable_progress_bar()
    transformers_logging.disable_progress_bar()
    enable_progress_bars()  # the Hub's, which the line above turned off too: a download can take long
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for library, level in levels.items():
            library.set_verbosity(level)


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except Exception as error:  # the Hub, JSON, safetensors and torch each have their own
        raise ValueError(f"cannot load {what}: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    """diffusers wraps the errors that say what to do in others that do not."""
    link: BaseException | None = error
    while link:
        if isinstance(link, GatedRepoError):
            return "its repository is gated; accept its terms on huggingface.co, then log in with `hf auth login`"
        if isinstance(link, RepositoryNotFoundError):
            return "there is no such file, folder or public repository; for a private one, log in with `hf auth login`"
        if isinstance(link, ModuleNotFoundError) and link.name:
            return f"it needs a package that is missing; run `pip install {link.name.partition('.')[0]}`"
        link = link.__cause__ or link.__context__
    return str(error).strip().partition("\n")[0]


def _choose_dtype(device: torch.device, components: Mapping[str, Any]) -> torch.dtype:
    if device.type == "cpu" or "vae" not in components:
        return torch.float32
    if "transformer" not in components:
        return torch.float16
    # Transformers overflow float16.
    if device.type == "cuda":
        with torch.cuda.device(device):
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type != "mps" or torch.backends.mps.is_macos_or_newer(14, 0)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def _only_variant(files: Iterable[str]) -> str | None:
    """The variant to load, if some network has no plain weights."""
    variants: dict[str, set[str | None]] = {}
    for file in files:
        if found := re.fullmatch(r"([^/]+)/[^/.]+(?:\.([^/.-]+))?(?:-\d+-of-\d+)?\.(?:safetensors|bin)", file):
            variants.setdefault(found[1], set()).add(found[2])
    needed = set().union(*(each for each in variants.values() if None not in each))
    if len(needed) > 1:
        raise ValueError(f"it has the variants {', '.join(sorted(map(str, needed)))}; choose one with --variant")
    return next(iter(needed), None)


def _from_folder_or_hub(name: str, variant: str | None, device: torch.device, dtype: torch.dtype | None) -> Any:
    folder = Path(name)
    if folder.exists() and not (folder / "model_index.json").exists():
        raise ValueError("it is not a folder with a model_index.json")
    dtype = dtype or _choose_dtype(device, DiffusionPipeline.load_config(name))
    if folder.exists():
        variant = variant or _only_variant(path.relative_to(folder).as_posix() for path in folder.glob("*/*"))
    try:
        return DiffusionPipeline.from_pretrained(name, dtype=dtype, variant=variant)
    except OSError:
        if variant or folder.exists() or not (variant := _only_variant(huggingface_hub.list_repo_files(name))):
            raise
        return DiffusionPipeline.from_pretrained(name, dtype=dtype, variant=variant)


def _from_single_file(name: str, config: str | None, device: torch.device, dtype: torch.dtype | None) -> Any:
    checkpoint = load_single_file_checkpoint(name)
    config = config or fetch_diffusers_config(checkpoint)["pretrained_model_name_or_path"]
    # Trainers mark these with empty tensors, which diffusers passes over.
    marks: dict[str, dict[str, Any]] = {
        "v_pred": {"prediction_type": "v_prediction"},
        "ztsnr": {"rescale_betas_zero_snr": True},
    }
    facts = {key: value for mark, fact in marks.items() if mark in checkpoint for key, value in fact.items()}
    del checkpoint
    components = DiffusionPipeline.load_config(config)
    pipeline_class = getattr(diffusers, components["_class_name"])
    pipe = pipeline_class.from_single_file(name, config=config, dtype=dtype or _choose_dtype(device, components))
    if facts:
        pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, **facts)
        pipe.scheduler.register_to_config(**facts)
    return pipe


def load_pipeline(
    name: str, variant: str | None, config: str | None, device: torch.device, dtype: torch.dtype | None
) -> Any:
    """The pipeline, still on the CPU. Without a `dtype`, it takes the one that suits `device`."""
    is_file = Path(name).is_file() or name.casefold().endswith((".safetensors", ".ckpt"))
    if (variant and is_file) or (config and not is_file):
        raise ValueError("--variant is for a folder or a repository, and --config for a single file")
    with _loading(f"the model {name}"):
        if is_file and not (Path(name).is_file() or name.startswith("https://")):
            raise ValueError("there is no such file")
        return (
            _from_single_file(name, config, device, dtype)
            if is_file
            else _from_folder_or_hub(name, variant, device, dtype)
        )


def apply_loras(pipe: Any, loras: Sequence[tuple[str, float]]) -> None:
    """Merge each LoRA into the weights, so that it costs nothing at each call."""
    for source, weight in loras:
        with _loading(f"the LoRA {source}"):
            if not hasattr(pipe, "load_lora_weights"):
                raise ValueError(f"a {type(pipe).__name__} takes none")
            path = Path(source)
            if not path.exists() and path.suffix == ".safetensors" and source.count("/") != 2:
                raise ValueError("there is no such file")
            # The last part of a path, or of "owner/name/file.safetensors", names the file.
            named = {"weight_name": path.name} if path.is_file() or path.suffix == ".safetensors" else {}
            pipe.load_lora_weights(str(path.parent) if named else source, adapter_name="lora", **named)
            if not any(pipe.get_list_adapters().values()):
                raise ValueError("none of its layers is in this model")
            pipe.fuse_lora(lora_scale=weight)
            pipe.unload_lora_weights()
