"""What several test files need."""

import contextlib
import functools
import sys
from unittest import mock

import pytest
import torch
from tiny_pipelines import run
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import small

import expsamplers as es
from expsamplers.tools.cli import main

SD = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
DETERMINISTIC = [name for name, method in es.METHODS.items() if not method.stochastic]
STOCHASTIC = [name for name, method in es.METHODS.items() if method.stochastic]


def noise(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape or (2, 4, 8, 8), generator=torch.Generator().manual_seed(seed)).to(dtype)


def seeded(*seeds):
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return generators if len(seeds) > 1 else generators[0]


def rms(x):
    return x.double().square().mean().sqrt().item()


@contextlib.contextmanager
def watched(scheduler):
    """Collects the timesteps that `step` is given."""
    timesteps, step = [], scheduler.step

    @functools.wraps(step)
    def recording(output, timestep, *args, **keywords):
        timesteps.append(float(timestep))
        return step(output, timestep, *args, **keywords)

    with mock.patch.object(scheduler, "step", recording):
        yield timesteps


def told(pipe, call, **overrides):
    """The timesteps that the scheduler's steps were given."""
    with watched(pipe.scheduler) as timesteps:
        run(pipe, call, **overrides)
    return timesteps


def gaussian_for(scheduler):
    return es.toys.Gaussian(scheduler.schedule, scheduler.prediction)


def denoise(scheduler, model, x, timesteps=None, **step_options):
    """The loop of a diffusers pipeline."""
    for t in scheduler.timesteps if timesteps is None else timesteps:
        scaled = scheduler.scale_model_input(x, t) if hasattr(scheduler, "scale_model_input") else x
        x = scheduler.step(model(scaled, t), t, x, **step_options).prev_sample
    return x


def mixture(schedule, prediction="epsilon", shape=(3, 4, 4), std=0.3):
    """A nonlinear toy with six classes."""
    return es.toys.GaussianMixture(schedule, 0.6 * noise(6, *shape, seed=7), prediction, std)


class Operations(TorchDispatchMode):
    """Records the operations that would launch a kernel or read from a device."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and "empty" not in function.__name__:
            self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))

    @property
    def reads(self):
        return sum("local_scalar" in name or name.startswith("item") for name in self.names)


@functools.cache
def toy_calibration():
    """For 8 steps on Stable Diffusion's betas, and samples of shape 3×4×4."""
    schedule = es.ExpScheduler(**SD).schedule
    return es.calibrate(mixture(schedule), steps=[8], schedule=schedule, like=noise(20, 3, 4, 4), progress=False)


def small_run(kind, guidance, steps, **options):
    """Twenty images of the small trained network, on a seed that nothing is tuned on."""
    pipe = small.load(kind)
    pipe.scheduler = es.ExpScheduler.from_config(pipe.scheduler.config, **options)
    return pipe(2 * list(range(10)), guidance, steps, seeded(900), output_type="latent").images


@functools.cache
def _small_reference(kind, guidance):
    return small_run(kind, guidance, 60, method="unipc_2", grid="logistic")


def small_error(kind, guidance, steps, **options):
    """The geometric mean over the images, so that one which branches off cannot decide."""
    distances = small_run(kind, guidance, steps, **options) - _small_reference(kind, guidance)
    return distances.flatten(1).square().mean(1).log().mean().div(2).exp().item()


def command(*arguments):
    """Run the command line in this process, and return its exit status."""
    with mock.patch.object(sys, "argv", ["expsamplers", *map(str, arguments)]), pytest.raises(SystemExit) as exit_:
        main()
    return exit_.value.code or 0


def share_arrived(change, expected):
    """How much of the `expected` change is in `change`."""
    return ((change * expected).sum() / expected.square().sum()).item()
