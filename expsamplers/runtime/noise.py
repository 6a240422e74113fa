"""Fresh noise for the stochastic methods."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

Generators = torch.Generator | Sequence[torch.Generator] | None
Seed = int | Sequence[int] | None


def check_seed(seed: Seed) -> None:
    """Refuse anything but None, a whole number from 0, or a list of them."""
    seeds = [] if seed is None else seed if isinstance(seed, Sequence) else [seed]
    if not all(isinstance(each, Integral) and each >= 0 for each in seeds):
        raise ValueError(f"seed must be a non-negative integer or a list of them, not {seed!r}")


def hashed_seed(seed: int) -> int:
    """A seed whose draws do not repeat the initial noise of a caller who used `seed` for that."""
    return int(np.random.SeedSequence(seed).generate_state(1)[0])


class NoiseSource:
    """Unit noise: from `generator` if there is one, else from `seed`, else from torch's global state.

    A list of generators or of seeds gives each sample a stream of its own. One seed s stands for s, s + 1, ….
    `streams` is where the seeds' streams stand, as plain data; a new source that is given it carries on from there.
    """

    def __init__(self, seed: Seed = None, generator: Generators = None, streams: tuple[Tensor, ...] = ()) -> None:
        self._seed, self._generator, self.streams = seed, generator, streams

    def __call__(self, like: Tensor) -> Tensor:
        if self._generator:
            generators = [self._generator] if isinstance(self._generator, torch.Generator) else self._generator
            return _draw(like, generators, may_share=True)
        if self._seed is None:
            return torch.randn_like(like)
        if self.streams:
            generators = [torch.Generator(like.device).set_state(stream) for stream in self.streams]
        else:
            seeds = self._seed if isinstance(self._seed, Sequence) else range(self._seed, self._seed + len(like))
            generators = [torch.Generator(like.device).manual_seed(hashed_seed(seed)) for seed in seeds]
        noise = _draw(like, generators, may_share=False)
        self.streams = tuple(generator.get_state() for generator in generators)
        return noise


def _draw(like: Tensor, generators: Sequence[torch.Generator], may_share: bool) -> Tensor:
    if len(generators) != len(like) and not (may_share and len(generators) == 1):
        raise ValueError(f"{len(generators)} generators or seeds do not match a batch of {len(like)}")
    shape = like.shape if len(generators) == 1 else (1, *like.shape[1:])
    draws = [torch.randn(shape, generator=each, device=each.device, dtype=like.dtype) for each in generators]
    return (draws[0] if len(draws) == 1 else torch.cat(draws)).to(like.device)
