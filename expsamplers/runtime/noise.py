"""Fresh noise for the stochastic methods."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
        with self.generators(like) as generators:
            if generators is None:
                return torch.randn_like(like)
            listed = [generators] if isinstance(generators, torch.Generator) else generators
            return _draw(like, listed, may_share=bool(self._generator))

    @contextmanager
    def generators(self, like: Tensor) -> Iterator[Generators]:
        """What to draw from, for whoever draws by themselves."""
        if self._generator or self._seed is None:
            yield self._generator or None
            return
        if self.streams:
            generators = [torch.Generator(like.device).set_state(stream) for stream in self.streams]
        else:
            seeds = self._seed if isinstance(self._seed, Sequence) else range(self._seed, self._seed + len(like))
            generators = [torch.Generator(like.device).manual_seed(hashed_seed(seed)) for seed in seeds]
        yield generators
        self.streams = tuple(generator.get_state() for generator in generators)


def _draw(like: Tensor, generators: Sequence[torch.Generator], may_share: bool) -> Tensor:
    if len(generators) != len(like) and not (may_share and len(generators) == 1):
        raise ValueError(f"{len(generators)} generators or seeds do not match a batch of {len(like)}")
    shape = like.shape if len(generators) == 1 else (1, *like.shape[1:])
    draws = [torch.randn(shape, generator=each, device=each.device, dtype=like.dtype) for each in generators]
    return (draws[0] if len(draws) == 1 else torch.cat(draws)).to(like.device)


@contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    """Some pipelines also draw from torch's global generators, and every run of a seed must see the same values."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = range(torch.accelerator.device_count()) if accelerator else ()
    with torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cuda"):
        torch.manual_seed(hashed_seed(seed))  # another stream than the initial noise's
        yield
