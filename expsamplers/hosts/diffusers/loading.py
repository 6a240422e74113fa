"""Loading a pipeline from the Hub, a folder or a single file, through diffusers' own loaders."""

import importlib
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub
import torch
from diffusers import DiffusionPipeline
from diffusers.loaders.single_file_utils import (
    SingleFileComponentError,
    fetch_diffusers_config,
    load_single_file_checkpoint,
)
from diffusers.utils import logging as diffusers_logging
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.utils import enable_progress_bars
from transformers.utils import logging as transformers_logging

from expsamplers.hosts.diffusers.declarations import PREDICTIONS, declared_config


class _LoadingError(ValueError):
    """It names what could not be loaded, and why."""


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
def loading(what: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except _LoadingError as error:  # of one of its parts
        raise _LoadingError(f"for {what}, {error}") from error
    except Exception as error:  # the Hub, JSON, safetensors and torch each have their own
        raise _LoadingError(f"cannot load {what}: {_cause(error)}") from error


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


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.glob("*/*")]


def _repository_files(name: str) -> list[str]:
    """As the Hub lists them, or with no network, those that were downloaded."""
    try:
        return huggingface_hub.list_repo_files(name)
    except Exception:  # being offline has another class in each HTTP library
        if not isinstance(index := huggingface_hub.try_to_load_from_cache(name, "model_index.json"), str):
            raise
        return _files_in(Path(index).parent)


def local_file(name: str) -> Path:
    """A path, or "owner/repository/path/to/file" or its address on the Hub, which is downloaded."""
    address = re.fullmatch(r"https://(?:huggingface\.co|hf\.co)/([^/]+/[^/]+)/(?:blob|resolve)/([^/]+)/([^?]+).*", name)
    if address:
        return Path(huggingface_hub.hf_hub_download(address[1], address[3], revision=address[2]))
    path, named = Path(name), re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/(.+)", name)
    if path.is_file():
        return path
    if not named or Path(path.parts[0]).exists() or path.parts[0].casefold() == "models":
        raise ValueError("there is no such file")
    return Path(huggingface_hub.hf_hub_download(named[1], named[2]))


def _from_folder_or_hub(name: str, variant: str | None, device: torch.device, dtype: torch.dtype | None) -> Any:
    folder = Path(name)
    if folder.exists() and not (folder / "model_index.json").exists():
        raise ValueError("it is not a folder with a model_index.json")
    dtype = dtype or _choose_dtype(device, DiffusionPipeline.load_config(name))
    if folder.exists():
        variant = variant or _only_variant(_files_in(folder))
    try:
        return DiffusionPipeline.from_pretrained(name, dtype=dtype, variant=variant)
    except OSError:
        if variant or folder.exists() or not (variant := _only_variant(_repository_files(name))):
            raise
        return DiffusionPipeline.from_pretrained(name, dtype=dtype, variant=variant)


def _from_single_file(
    path: Path, config: str | None, prediction: str | None, device: torch.device, dtype: torch.dtype | None
) -> tuple[Any, dict[str, Any]]:
    """The pipeline, and what the file declares for its scheduler. Parts that the file lacks come from `config`."""
    checkpoint = load_single_file_checkpoint(str(path))
    config = config or fetch_diffusers_config(checkpoint)["pretrained_model_name_or_path"]
    declared = declared_config(path, checkpoint.keys(), prediction)
    del checkpoint
    with loading(f"its configs from {config}"):
        components = DiffusionPipeline.load_config(config)
    pipeline_class, dtype = getattr(diffusers, components["_class_name"]), dtype or _choose_dtype(device, components)
    parts: dict[str, Any] = {}
    while True:
        try:
            return pipeline_class.from_single_file(str(path), config=config, dtype=dtype, **parts), declared
        except SingleFileComponentError as error:
            missing = re.search(r"^(\w+) = \w+\.from_pretrained", str(error), re.MULTILINE)
            if not missing or missing[1] in (*parts, "unet", "transformer"):
                raise
            library, class_name = components[missing[1]]
            with loading(f"the {missing[1]}, which the file does not hold, from {config}"):
                part_class = getattr(importlib.import_module(library), class_name)
                parts[missing[1]] = part_class.from_pretrained(config, subfolder=missing[1], dtype=dtype)


def load_pipeline(
    name: str,
    variant: str | None,
    config: str | None,
    device: torch.device,
    dtype: torch.dtype | None,
    prediction: str | None = None,
) -> Any:
    """The pipeline, still on the CPU. Without a `dtype`, it takes the one that suits `device`."""
    is_file = Path(name).is_file() or name.casefold().partition("?")[0].endswith((".safetensors", ".ckpt"))
    if (variant and is_file) or (config and not is_file):
        raise ValueError("--variant is for a folder or a repository, and --config for a single file")
    with loading(f"the model {name}"):
        if is_file:
            pipe, declared = _from_single_file(local_file(name), config, prediction, device, dtype)
        else:
            pipe, declared = _from_folder_or_hub(name, variant, device, dtype), {}
            declared |= {"prediction_type": PREDICTIONS[prediction]} if prediction else {}
        if declared:
            if "beta_start" not in pipe.scheduler.config:
                raise ValueError(f"{', '.join(declared)} cannot be set for a {type(pipe.scheduler).__name__}")
            pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, **declared)
            pipe.scheduler.register_to_config(**declared)
        return pipe


def as_editor(pipe: Any, inpaints: bool) -> Any:
    """The pipeline's img2img or inpainting form, on the same networks."""
    with quiet():
        return (diffusers.AutoPipelineForInpainting if inpaints else diffusers.AutoPipelineForImage2Image).from_pipe(
            pipe
        )
