"""A pipeline with fixed calls and seeds, on which samplers are run, timed and cached."""

import functools
import hashlib
import inspect
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import safetensors.torch
import torch
from PIL.Image import Image
from torch import Tensor

from expsamplers.calibration.runner import Arguments, check_calls
from expsamplers.core.files import write_atomically
from expsamplers.evaluation.samplers import Sampler
from expsamplers.scheduler.borrowing import run_pipeline


class Outcome(NamedTuple):
    """The final latents of all of a workload's calls, and the wall time that they took."""

    latents: Tensor
    seconds: float


def _intercept_steps(scheduler: Any, handle: Callable[[Tensor], None]) -> Any:
    """Show `handle` each state that the scheduler returns. The signature stays, as pipelines inspect it."""
    step = scheduler.step
    # DDPMPipeline and DDIMPipeline send these to any scheduler, which would rule out stock UniPC and DEIS.
    refused = {"generator", "eta", "use_clipped_model_output"} - inspect.signature(step).parameters.keys()

    @functools.wraps(step)
    def intercepted(*args: Any, **keywords: Any) -> Any:
        result = step(*args, **{name: value for name, value in keywords.items() if name not in refused})
        handle(result[0])
        return result

    scheduler.step = intercepted
    return scheduler


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return hashlib.sha256(value.detach().double().cpu().numpy().tobytes()).hexdigest()
    return hashlib.sha256(value.tobytes()).hexdigest() if hasattr(value, "tobytes") else repr(value)


class Workload:
    """Call i of `calls` always runs on seed `first_seed + i`. Outcomes are kept in the folder `cache`, if given."""

    def __init__(self, pipe: Any, calls: Sequence[Arguments], first_seed: int, cache: Path | None = None) -> None:
        check_calls(calls)
        self.pipe, self.calls, self.first_seed, self.cache = pipe, calls, first_seed, cache
        self.config = pipe.scheduler.config

    @functools.cached_property
    def _identity(self) -> list[Any]:
        """All that decides an outcome, so that a retrained or reconfigured model never meets an old one."""
        networks = [part for part in self.pipe.components.values() if isinstance(part, torch.nn.Module)]
        weights = [
            (str(weight.dtype), weight.device.type, _describe(weight.flatten()[:: 1 + weight.numel() // 256]))
            for network in networks
            for weight in network.parameters()
        ]
        config = {key: value for key, value in self.config.items() if not key.startswith("_")}
        return [type(self.pipe).__name__, diffusers.__version__, config, weights, self.calls, self.first_seed]

    def _cache_file(self, sampler: Sampler, steps: int) -> Path | None:
        if self.cache is None:
            return None
        key = [self._identity, sampler.scheduler_class.__name__, sampler.options, steps]
        digest = hashlib.sha256(json.dumps(key, sort_keys=True, default=_describe).encode()).hexdigest()
        return self.cache / f"{digest[:32]}.safetensors"

    def is_cached(self, sampler: Sampler, steps: int) -> bool:
        path = self._cache_file(sampler, steps)
        return path is not None and path.exists()

    def run(self, sampler: Sampler, steps: int, on_call: Callable[[], Any] = lambda: None) -> Outcome:
        """Run every call with `steps` model calls. `on_call` is told of each model call."""
        finals: dict[int, Tensor] = {}

        def keep(index: int, state: Tensor) -> None:
            finals[index] = state
            on_call()

        start = time.perf_counter()
        for index, call in enumerate(self.calls):
            scheduler = _intercept_steps(sampler.build(self.config), functools.partial(keep, index))
            run_pipeline(self.pipe, scheduler, call, steps, self.first_seed + index)
            finals[index] = finals[index].float().cpu()
        return Outcome(torch.cat(list(finals.values())).contiguous(), time.perf_counter() - start)

    def run_cached(self, sampler: Sampler, steps: int, on_call: Callable[[], Any] = lambda: None) -> Outcome:
        """`run`, unless its outcome is in the cache."""
        path = self._cache_file(sampler, steps)
        if path is not None and path.exists():
            stored = safetensors.torch.load_file(path)
            return Outcome(stored["latents"], stored["seconds"].item())
        outcome = self.run(sampler, steps, on_call)
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            tensors = {"latents": outcome.latents, "seconds": torch.tensor(outcome.seconds)}
            write_atomically(path, safetensors.torch.save(tensors))
        return outcome

    def pictures(self, latents: Tensor, limit: int) -> list[Image]:
        """The first `limit` latents as pictures. Only the pipeline knows how, so it runs one step that ends on them."""
        pictures: list[Image] = []
        position = 0

        def overwrite(state: Tensor) -> None:
            nonlocal position
            state.copy_(latents[position : position + len(state)])
            position += len(state)

        for call in self.calls:
            if len(pictures) < limit:
                scheduler = _intercept_steps(Sampler("decoder").build(self.config), overwrite)
                made = run_pipeline(self.pipe, scheduler, call, 1, self.first_seed, output_type="pil")[0]
                pictures += [item if isinstance(item, Image) else item[0] for item in made]  # a video's first frame
        return pictures[:limit]
