"""diffusers' own caches, which skip parts of a transformer at some steps."""

import ast
import contextlib
import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import diffusers
import torch
from torch import Tensor, nn
lazy from diffusers.hooks._helpers import TransformerBlockRegistry

from expsamplers.hosts.diffusers.gates import networks_of


def cacheable_networks(pipe: Any) -> list[Any]:
    """The transformers whose blocks diffusers knows how to cache."""

    def is_known(block: nn.Module) -> bool:
        with contextlib.suppress(ValueError):
            return bool(TransformerBlockRegistry.get(type(block)))
        return False

    return [each for each in _with_cache_methods(pipe) if any(map(is_known, each.modules()))]


def _with_cache_methods(pipe: Any) -> list[Any]:
    return [each for network in networks_of(pipe) for each in network.modules() if hasattr(type(each), "enable_cache")]


def enabled_caches(pipe: Any) -> dict[Any, Any]:
    """The config of each network that has a cache on."""
    return {each: config for each in _with_cache_methods(pipe) if (config := vars(each).get("_cache_config"))}


def check_no_cache(pipe: Any, consequence: str) -> None:
    """Refuse a pipeline with one of diffusers' caches on, or with cache-dit's."""
    if enabled_caches(pipe) or any(vars(each).get("_is_cached") for each in networks_of(pipe)):
        raise ValueError(f"a cache is on, {consequence}; call disable_cache() first")


@contextlib.contextmanager
def with_caches(pipe: Any, configs: Mapping[Any, Any]) -> Iterator[None]:
    """While this lasts, the networks have these caches and no others."""
    before = enabled_caches(pipe)

    def switch_to(wanted: Mapping[Any, Any]) -> None:
        for network in enabled_caches(pipe):
            network.disable_cache()
        for network, config in wanted.items():
            network.enable_cache(config)

    try:
        switch_to(configs)
        yield
    finally:
        switch_to(before)


def cache_config(name: str, options: Mapping[str, Any]) -> Any:
    return getattr(diffusers, f"{name}Config")(**options)


def magnitude_ratios(pipe: Any, steps: int, run: Callable[[], object]) -> list[float]:
    """What MagCache must know of a model. diffusers prints it after one `run`, unless two networks shared the steps."""
    config = cache_config("MagCache", {"calibrate": True, "num_inference_steps": steps})
    with (
        with_caches(pipe, dict.fromkeys(cacheable_networks(pipe), config)),
        contextlib.redirect_stdout(io.StringIO()) as text,
    ):
        run()
    return list(ast.literal_eval(next((line for line in text.getvalue().splitlines() if line[:2] == "[1"), "[]")))


@contextlib.contextmanager
def counting_work(networks: list[Any]) -> Iterator[list[int]]:
    """Collects the multiplications of each linear layer that runs, so that a partial pass counts for what it is."""
    products: list[int] = []

    def count(layer: nn.Linear, _: object, output: Tensor) -> None:
        products.append(output.numel() * layer.in_features)

    with contextlib.ExitStack() as hooks:
        for layer in (each for network in networks for each in network.modules() if isinstance(each, torch.nn.Linear)):
            hooks.enter_context(layer.register_forward_hook(count))
        yield products
