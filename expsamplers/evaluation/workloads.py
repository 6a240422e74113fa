"""A model with fixed inputs and seeds, on which samplers are run, timed and cached."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from PIL.Image import Image
from torch import Tensor

from expsamplers import __version__
from expsamplers.calibration.runner import Arguments, ModelRunner, check_calls
from expsamplers.core.files import write_atomically
from expsamplers.evaluation.fingerprint import fingerprint
from expsamplers.evaluation.samplers import Sampler, reference_sampler, textbook_samplers
from expsamplers.planning.calibration import Calibration
from expsamplers.planning.planner import Solver, choose_plan
from expsamplers.runtime.trial import Trial


class Outcome(NamedTuple):
    """The final latents of all of a workload's runs, the wall time of them all, and the model calls of one."""

    latents: Tensor
    seconds: float
    calls: int


def synchronised_clock(like: Tensor) -> float:
    """The time once the tensor's own device is done."""
    if not like.is_cpu:
        torch.accelerator.synchronize(like.device)
    return time.perf_counter()


class Workload(ABC):
    """Entry i of `calls` always runs on seed `first_seed + i`. Outcomes are kept in the folder `cache`, if given."""

    reference: Sampler
    calibration: Calibration | None = None  # the one that the model came with
    rivals: list[Sampler]  # the user's own setting, then the most popular one, then the others

    def __init__(self, calls: Sequence[Arguments], first_seed: int, cache: Path | None) -> None:
        check_calls(calls)
        self.calls, self.first_seed, self.cache = calls, first_seed, cache

    @abstractmethod
    def run_one(self, sampler: Sampler, steps: int, index: int, on_step: Callable[[Tensor], None]) -> None:
        """Run one entry of `calls`, and show `on_step` each new state."""

    @abstractmethod
    def check(self, calibration: Calibration) -> None:
        """Refuse a calibration of another model."""

    def pictures(self, latents: Tensor, limit: int) -> list[Image]:
        """The first `limit` latents as pictures, if the model can decode them."""
        return []

    def identity(self) -> object:
        """All that decides an outcome, besides the sampler, the inputs and the seeds."""
        raise NotImplementedError

    def run(self, sampler: Sampler, steps: int, on_call: Callable[[], object] = lambda: None) -> Outcome:
        """Run every entry with `steps` steps. `on_call` is told of each model call."""
        finals, made, start = [], 0, time.perf_counter()
        latest = torch.empty(0)

        def keep(state: Tensor) -> None:
            nonlocal latest, made
            latest, made = state, made + 1
            on_call()

        for index in range(len(self.calls)):
            self.run_one(sampler, steps, index, keep)
            finals.append(latest.float().cpu())
        if len({final.shape[1:] for final in finals}) > 1:
            raise ValueError("the calls make latents of different shapes; compare one size at a time")
        return Outcome(torch.cat(finals).contiguous(), time.perf_counter() - start, made // len(self.calls))

    @cached_property
    def _key(self) -> str:
        return fingerprint(
            [self.identity(), self.calls, self.first_seed, __version__, version("diffusers"), version("torch")]
        )

    def _cache_file(self, sampler: Sampler, steps: int) -> Path | None:
        if self.cache is None:
            return None
        return (
            self.cache / f"{fingerprint([self._key, sampler.stock, sampler.grid, sampler.options, steps])}.safetensors"
        )

    def cached(self, sampler: Sampler, steps: int) -> Outcome | None:
        """The stored outcome, if there is one and it is intact."""
        if (path := self._cache_file(sampler, steps)) is None:
            return None
        try:
            stored = safetensors.torch.load(path.read_bytes())
        except (OSError, KeyError, safetensors.SafetensorError):
            return None
        if bytes(stored.pop("digest", torch.empty(0, dtype=torch.uint8)).numpy()) != fingerprint(stored).encode():
            return None
        return Outcome(stored["latents"], stored["seconds"].item(), int(stored["calls"]))

    def run_cached(self, sampler: Sampler, steps: int, on_call: Callable[[], object] = lambda: None) -> Outcome:
        """`run`, unless its outcome is in the cache."""
        if outcome := self.cached(sampler, steps):
            return outcome
        outcome = self.run(sampler, steps, on_call)
        if path := self._cache_file(sampler, steps):
            path.parent.mkdir(parents=True, exist_ok=True)
            tensors = {name: torch.as_tensor(value) for name, value in outcome._asdict().items()}
            tensors["digest"] = torch.tensor([*fingerprint(tensors).encode()], dtype=torch.uint8)
            write_atomically(path, safetensors.torch.save(tensors))
        return outcome


class ModelWorkload(Workload):
    """A bare model. Its rivals are the textbook methods, as we implement them."""

    def __init__(self, runner: ModelRunner, baseline: str, calls: Sequence[Arguments], first_seed: int) -> None:
        super().__init__(calls, first_seed, None)
        self._runner, self.reference, self.rivals = runner, reference_sampler({}), textbook_samplers(baseline)

    def check(self, calibration: Calibration) -> None:
        calibration.check(self._runner.schedule)

    def run_one(self, sampler: Sampler, steps: int, index: int, on_step: Callable[[Tensor], None]) -> None:
        solver = Solver(sampler.options["method"], sampler.options.get("grid"), sampler.options.get("calibration"))
        trial = Trial(steps, lambda request: choose_plan(request, solver), lambda call, x, x0, result: on_step(result))
        self._runner.run(self.calls[index], self.first_seed + index, trial)
