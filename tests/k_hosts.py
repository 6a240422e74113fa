"""Stand-ins for a k-diffusion host: its denoiser, and samplers in its style."""

import itertools
from types import SimpleNamespace

import numpy as np
import torch
from support import mixture, noise

import expsamplers as es


class CONST:
    """ComfyUI's class for a flow, which is known by its name."""

    sigma_min, sigma_max = 1e-3, 1.0

    def __init__(self, shift):
        self.schedule = es.FlowMatching(shift)

    def percent_to_sigma(self, percent):
        return self.schedule.warp(np.array([1 - percent]))[0]


class Denoiser:
    """As ComfyUI nests them: a denoiser holds a guider, which holds the model."""

    def __init__(self, sampling, cfg):
        self.inner_model = SimpleNamespace(cfg=cfg, inner_model=SimpleNamespace(model_sampling=sampling))
        self.model, self.sigmas = mixture(sampling.schedule, "x0", std=0.6), []

    def __call__(self, x, sigma, seed=None, denoise_mask=None):
        self.sigmas.append(float(sigma[0]))
        return self.model(x, sigma) * (1 if denoise_mask is None else denoise_mask)


def sample_euler(model, x, sigmas, extra_args=None, callback=None, disable=None):
    for sigma, following in itertools.pairwise(sigmas):
        x = torch.lerp(model(x, sigma.expand(len(x)), **extra_args or {}), x, following / sigma)
    return x


def sample_heun(model, x, sigmas):
    for sigma, following in itertools.pairwise(sigmas):
        slope = (x - model(x, sigma.expand(len(x)))) / sigma
        if following:
            trial = x + (following - sigma) * slope
            slope = (slope + (trial - model(trial, following.expand(len(x)))) / following) / 2
        x = x + (following - sigma) * slope
    return x


def sampled(sampler, sigmas, shift=3.0, cfg=4.0, **extra):
    denoiser = Denoiser(CONST(shift), cfg)
    return sampler.sampler_function(denoiser, noise(2, 3, 4, 4), sigmas, extra_args=extra), denoiser.sigmas


def readable(text):
    """A node's text as one line, once each of its own lines is seen to fit across the node."""
    assert max(map(len, text.splitlines())) < 30
    return text.replace("\n", " ")
