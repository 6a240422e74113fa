"""The caches that forecasts race, each at many settings. `pip install -e ".[benchmarks]"` brings two of them."""

import contextlib
import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from diffusers import UNet2DModel
from torch import Tensor, nn
lazy import cache_dit
lazy from DeepCache import DeepCacheSDHelper

from expsamplers.hosts.diffusers import caches
from expsamplers.hosts.diffusers.gates import networks_of
from workloads.winograd import WinogradConvolution


class Peer(NamedTuple):
    """`switched_on()` lasts for one call of the pipeline."""

    name: str
    options: dict[str, Any]
    switched_on: Callable[[], contextlib.AbstractContextManager[Any]]


def trained_part(pipe: Any) -> nn.Module:
    """What a peer caches, and is priced by. A canvas's network for detail runs at every step, for nothing."""
    (network,) = networks_of(pipe)
    return network.canvas.painter if hasattr(network, "canvas") else network


@contextlib.contextmanager
def counting_work(network: nn.Module) -> Iterator[list[int]]:
    """Collects the multiplications of each linear or convolutional layer that runs."""
    products: list[int] = []

    def count(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        is_winograd = isinstance(layer, WinogradConvolution)
        products.append(output.numel() * (9 * inputs[0].shape[1] if is_winograd else layer.weight[0].numel()))

    with contextlib.ExitStack() as hooks:
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Linear | nn.Conv2d | WinogradConvolution) and not name.endswith(".plain"):
                hooks.enter_context(layer.register_forward_hook(count))
        yield products


def peers_of(pipe: Any, steps: int, run: Callable[[], object], spectrum: Path | None) -> Iterator[Peer]:
    """`run` makes one call of the pipeline. `spectrum` is a checkout of github.com/hanjq17/Spectrum."""
    network = trained_part(pipe)
    if isinstance(network, UNet2DModel):
        for interval, branch in itertools.product((2, 3, 5, 8), (0, 1)):
            options = {"cache_interval": interval, "cache_branch_id": branch}
            yield Peer("DeepCache", options, partial(_deep_cache, pipe, network, options))
        return
    for name, options in _diffusers_settings(steps, caches.magnitude_ratios(pipe, steps, run)):
        yield Peer(name, options, partial(caches.with_caches, pipe, {network: caches.cache_config(name, options)}))
    for calibrator, threshold, warmup in itertools.product((None, "TaylorSeer", "FoCa"), (0.1, 0.2, 0.4), (4, 8)):
        options = {"Fn_compute_blocks": 1, "residual_diff_threshold": threshold, "max_warmup_steps": warmup}
        options["num_inference_steps"] = steps
        yield Peer("cache-dit", options | {"with": calibrator}, partial(_cache_dit, network, options, calibrator))
    if spectrum:
        for (window, growth), blend in itertools.product(((1, 0.1), (1, 0.25), (2, 0.75), (2, 3.0)), (0.0, 0.5, 1.0)):
            options = {"window": window, "growth": growth, "blend": blend}
            yield Peer("Spectrum", options, partial(_spectrum, network, spectrum, steps, **options))


def _diffusers_settings(steps: int, ratios: list[float]) -> Iterator[tuple[str, dict[str, Any]]]:
    for threshold in (0.03, 0.06, 0.1, 0.15, 0.25, 0.4):
        yield "FirstBlockCache", {"threshold": threshold}
    for threshold, skips, kept in itertools.product((0.06, 0.5), (2, 4, 7), (0.1, 0.2)):
        options = {"threshold": threshold, "max_skip_steps": skips, "retention_ratio": kept}
        yield "MagCache", options | {"mag_ratios": ratios, "num_inference_steps": steps}
    for interval, first, order in itertools.product((2, 3, 5, 8), (3, 7), (1, 2)):
        options = {"cache_interval": interval, "disable_cache_before_step": first, "max_order": order}
        yield "TaylorSeerCache", options | {"use_lite_mode": True, "taylor_factors_dtype": None}


@contextlib.contextmanager
def _cache_dit(network: nn.Module, options: dict[str, Any], calibrator: str | None) -> Iterator[None]:
    extrapolation = getattr(cache_dit, f"{calibrator}CalibratorConfig")() if calibrator else None
    adapter = cache_dit.BlockAdapter(
        transformer=network,
        blocks=[network.transformer_blocks, network.single_transformer_blocks],
        forward_pattern=[cache_dit.ForwardPattern.Pattern_1] * 2,
    )
    cache_dit.enable_cache(adapter, cache_dit.DBCacheConfig(**options), extrapolation)
    try:
        yield
    finally:
        cache_dit.disable_cache(adapter)


@contextlib.contextmanager
def _deep_cache(pipe: Any, network: nn.Module, options: dict[str, Any]) -> Iterator[None]:
    """DeepCache looks each timestep up in the scheduler's. The small UNets are told an angle, so it gets a count."""
    blocks = {name: getattr(network, name) for name in ("down_blocks", "mid_block", "up_blocks")}
    unet, scheduler = SimpleNamespace(forward=lambda *_: None, **blocks), SimpleNamespace(timesteps=range(1000))
    helper, calls = DeepCacheSDHelper(SimpleNamespace(unet=unet, scheduler=scheduler)), itertools.count()
    helper.set_params(**options)
    helper.enable()
    try:
        with network.register_forward_pre_hook(lambda *_: unet.forward(None, torch.tensor(next(calls)))):
            yield
    finally:
        helper.disable()


@contextlib.contextmanager
def _spectrum(
    network: nn.Module, checkout: Path, steps: int, window: float, growth: float, blend: float
) -> Iterator[None]:
    """Spectrum's own predictor, of the last block's features. After five full steps, its gaps grow."""
    spec = importlib.util.spec_from_file_location("spectrum", checkout / "src/utils/basis_utils.py")
    spec.loader.exec_module(theirs := importlib.util.module_from_spec(spec))
    theirs.DTYPE = torch.float32  # as the networks are
    predictor = theirs.Spectrum(theirs.ChebyshevForecaster(M=4, K=100, lam=0.1), taylor_order=1, w=blend)
    full, counter, forward = [0, 1, 2, 3, 4], itertools.count(), network.forward
    while full[-1] < steps:
        full.append(full[-1] + math.floor(window + growth * (len(full) - 5)))

    def cached(**arguments: Any) -> Any:
        step = next(counter)

        def swap_features(_: nn.Module, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            if step in full:
                predictor.update(50 * step / steps, inputs[0].flatten())
                return inputs
            return predictor.predict(50 * step / steps).view(inputs[0].shape), inputs[1]

        skipped = () if step in full else ("transformer_blocks", "single_transformer_blocks")
        with (
            mock.patch.dict(vars(network)["_modules"], dict.fromkeys(skipped, nn.ModuleList())),
            network.norm_out.register_forward_pre_hook(swap_features),
        ):
            return forward(**arguments)

    with mock.patch.object(network, "forward", cached):
        yield
