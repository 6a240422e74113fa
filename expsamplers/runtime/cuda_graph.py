"""A whole `sample()` loop as one CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from expsamplers.runtime.guidance import Model
from expsamplers.runtime.ownership import owning
from expsamplers.runtime.sampling import sample

_HOST_SIDE = ("callback", "progress", "grad", "generator", "seed")


def capture(model: Model, noise: Tensor, **options: Any) -> Callable[[Tensor], Tensor]:
    """Record `sample(model, noise, **options)`, and return a function that replays it on new noise of that shape.

    The model must be capturable: no reads from the device, and no control flow that depends on values.
    A stochastic method draws from the device's default generator, which `torch.manual_seed` seeds.
    """
    if used := [name for name in _HOST_SIDE if name in options]:
        raise ValueError(f"a CUDA graph replays only device work, so it takes no {used[0]}=")
    if not noise.is_cuda:
        raise ValueError(f"a CUDA graph needs noise on a CUDA device, not on {noise.device}")
    graph = torch.cuda.CUDAGraph()
    # A graph would record the addresses of autocast's cached weights, which are freed when autocast ends.
    uncached = torch.autocast(
        "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), cache_enabled=False
    )
    with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(noise.device), uncached, owning() as constants:
        static_noise = noise.clone()
        # Lazy set-up, such as cuDNN's, must happen before the capture, on a side stream.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), torch.random.fork_rng([noise.device]):
            sample(model, static_noise, **options)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            static_result = sample(model, static_noise, **options)

    # The graph holds only addresses; the last argument keeps the tensors at them alive.
    def replay(noise: Tensor, _owners: tuple[Any, ...] = (model, options, constants)) -> Tensor:
        if noise.shape != static_noise.shape:
            raise ValueError(f"the graph was captured for shape {tuple(static_noise.shape)}, not {tuple(noise.shape)}")
        static_noise.copy_(noise.detach())
        graph.replay()
        return static_result.clone()

    return replay
