"""From a diffusers scheduler whose timesteps are set to a `HostRun`. Its class's name plays no part.

The levels are read from its tables. What its steps do is measured on a copy, which also checks those levels.
"""

import contextlib
import copy
import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from expsamplers.core.grids import as_array
from expsamplers.core.host_run import FEW_STEP_SAMPLER, MOST_CALLS, HostRun
from expsamplers.core.levels import DATA, NOISE, VELOCITY, Form, Level
from expsamplers.core.stepping import Stepping
from expsamplers.forecasting.probe import OwnRandomness, Probe, UnservedError, stepping_from
from expsamplers.forecasting.snapshot import PLAIN
from expsamplers.runtime.thresholding import DynamicThreshold, StaticClamp, Threshold

_UNCLAMPED = {"clip_sample": False, "thresholding": False}
_CONSISTENCY_KEYS = ("original_inference_steps", "scale_factors", "clip_denoised")
_REMEMBERED = 16


class Reading(NamedTuple):
    """`threshold` is what the scheduler does to each x0."""

    run: HostRun
    threshold: Threshold | None = None


_readings: dict[tuple[Any, ...], Reading] = {}  # a pipeline makes the same run for every image


def _is_for_consistency(scheduler: Any) -> bool:
    """A config may have passed through such a class, so only the class's own parameters count."""
    parameters = [
        inspect.signature(vars(each)["__init__"]).parameters
        for each in type(scheduler).__mro__[:-1]
        if "__init__" in vars(each)
    ]
    is_trigonometric = scheduler.config.get("prediction_type") == "trigflow"
    return is_trigonometric or any(key in each for key in _CONSISTENCY_KEYS for each in parameters)


def check_readable(scheduler: Any) -> None:
    if hasattr(type(scheduler), "fork") and hasattr(type(scheduler), "plan"):
        raise ValueError("forecast keeps your own scheduler, and attach replaces it; use one of the two")
    has_levels = hasattr(scheduler, "sigmas") or hasattr(scheduler, "alphas_cumprod")
    if not hasattr(scheduler, "config") or not (has_levels or _is_for_consistency(scheduler)):
        kind = type(scheduler).__name__
        raise ValueError(f"the noise levels of a {kind} are not known, so its model calls cannot be forecast")


def read_run(
    scheduler: Any, like: Tensor, start: int = 0, end: int | None = None, step_options: Mapping[str, Any] = frozendict()
) -> Reading:
    """The run over `timesteps[start:end]`, before its first step. This reads from the device."""
    timesteps = scheduler.timesteps.tolist()
    end = len(timesteps) if end is None else end
    options = {name: value for name, value in step_options.items() if isinstance(value, PLAIN)}
    tables = (getattr(scheduler, name, None) for name in ("sigmas", "alphas_cumprod"))
    contents = (torch.as_tensor(each).cpu().double().numpy().tobytes() for each in tables if each is not None)
    identity = type(scheduler), repr(vars(scheduler.config)), *contents, *timesteps
    key = (*identity, start, end, like.ndim, *options.items())
    if (reading := _readings.get(key)) is None:
        if len(_readings) >= _REMEMBERED:
            _readings.clear()
        reading = _readings[key] = _read(scheduler, like, start, end, options)
    return reading


def steps_in(scheduler: Any, calls: int) -> int:
    """Heun makes two calls in each step but the last, and PNDM some more at its start."""
    if getattr(scheduler, "order", 1) == 2:
        return (calls + 1) // 2
    asked = getattr(scheduler, "num_inference_steps", None) or len(scheduler.timesteps)
    return max(1, calls - max(0, len(scheduler.timesteps) - asked))


def _read(scheduler: Any, like: Tensor, start: int, end: int, options: Mapping[str, Any]) -> Reading:
    calls = end - start
    unknown = (Level(0, 1, 1),) * (calls + 1)
    unread = HostRun(steps_in(scheduler, calls), levels=unknown, step_numbers=tuple(range(calls)))
    if _is_for_consistency(scheduler):
        return Reading(replace(unread, obstacle=FEW_STEP_SAMPLER))
    if calls > MOST_CALLS:
        return Reading(replace(unread, obstacle=f"a forecast serves at most {MOST_CALLS:,} steps"))
    try:
        levels, forms = _levels(scheduler)
        run = replace(unread, levels=levels[start : end + 1], forms=forms[start:end], top=levels[0].ratio)
        stepping, threshold = _measure(scheduler, like, run, start, options, _UNCLAMPED), _threshold(scheduler.config)
        # A class ignores the keys that it only inherited, and some ignore their own. If it clips, it is not linear.
        with contextlib.suppress(UnservedError):
            if threshold and np.allclose(_measure(scheduler, like, run, start, options, {}).weights, stepping.weights):
                threshold = None
        _check_levels(run, stepping)
    except UnservedError as error:
        return Reading(replace(unread, obstacle=str(error)))
    except Exception as error:  # it is the user's scheduler, and may need anything
        return Reading(replace(unread, obstacle=f"the scheduler could not be measured ({error!r})"))
    clamp = threshold.limit if isinstance(threshold, StaticClamp) else math.inf if threshold else None
    return Reading(replace(run, stepping=stepping, clamp=clamp), threshold)


def _measure(
    scheduler: Any, like: Tensor, run: HostRun, start: int, options: Mapping[str, Any], changes: Mapping[str, Any]
) -> Stepping:
    twin = copy.deepcopy(scheduler)
    vars(twin).pop("step", None)  # somebody's wrapper, which is bound to the original
    twin.register_to_config(**changes)
    if str(twin.config.get("variance_type")).startswith("learned"):
        twin.register_to_config(variance_type="fixed_large")
    twin.variance_type = twin.config.get("variance_type")
    parameters, probe = inspect.signature(twin.step).parameters, Probe(run.calls + 1, like)
    states, earlier = [probe.impulse()], dict[str, Any](old_pred_original_sample=None, timestep_back=None)
    with OwnRandomness(), torch.no_grad():
        for t, level, form in zip(twin.timesteps[start:], run.levels, run.forms, strict=False):
            getattr(twin, "scale_model_input", lambda *_: None)(states[-1], t)  # some warn without it
            of_x, of_x0 = DATA.convert(form, level)
            output = of_x * states[-1] + of_x0 * probe.impulse()
            keywords = {name: value for name, value in {**options, **earlier}.items() if name in parameters}
            result = twin.step(output, timestep=t, sample=states[-1].clone(), **keywords)
            states.append(result[0].clone())
            if "timestep_back" in parameters:  # CogVideoX's loop keeps its scheduler's history
                earlier = {"old_pred_original_sample": result[1], "timestep_back": t}
    return stepping_from(*probe.read(states), range(1, run.calls + 1))


def _check_levels(run: HostRun, stepping: Stepping) -> None:
    """Told that x0 is 1, a scheduler must make states that hold α of it."""
    signal = stepping.start * run.levels[0].alpha + stepping.weights.sum(1)
    if any(abs(held - level.alpha) > 0.15 * level.norm for held, level in zip(signal, run.levels[1:-1], strict=False)):
        raise UnservedError("the scheduler's steps do not follow its noise levels")


def _levels(scheduler: Any) -> tuple[tuple[Level, ...], tuple[Form, ...]]:
    """The level of each timestep and of the end, at the scale of the scheduler's samples; and each output's form."""
    config, times = scheduler.config, as_array(scheduler.timesteps)
    sigmas, count = as_array(getattr(scheduler, "sigmas", ())), len(times)
    is_diffusion = hasattr(scheduler, "alphas_cumprod") or hasattr(scheduler, "precondition_inputs")
    is_flow = not is_diffusion or config.get("use_flow_sigmas")
    slope = Form(1.0, -1.0) if config.get("invert_sigmas") else VELOCITY
    if is_flow and sigmas.max() <= 1:
        sigmas = 1 - sigmas if config.get("invert_sigmas") else sigmas
        # The multistep classes lower the top by a millionth, to keep their logarithms finite.
        alphas = np.where(sigmas > 1 - 1e-5, 0.0, 1 - sigmas)
    elif is_flow:  # Cosmos steps x0 + σ·ε with the flow's class
        alphas, slope = np.ones(count), NOISE
    else:
        has_midpoints = getattr(scheduler, "order", 1) == 2 and len(set(times)) == count
        if len(sigmas) != count + 1 or has_midpoints:
            signal = as_array(scheduler.alphas_cumprod)
            signal = np.interp(times, range(len(signal)), signal)
            alphas, sigmas = np.sqrt(signal), np.sqrt(1 - signal)
        else:
            alphas, sigmas = 1 / np.hypot(1, sigmas), sigmas / np.hypot(1, sigmas)
        if float(scheduler.init_noise_sigma) != 1:  # Euler and its kin carry x0 + σ·ε
            alphas, sigmas = np.ones_like(alphas), sigmas / alphas
    # A step at σ = 0 changes nothing, but its output must still have a meaning.
    pairs = [*zip(alphas[:count].tolist(), np.maximum(sigmas[:count], 1e-6).tolist(), strict=True), (1.0, 0.0)]
    levels = tuple(Level(position, *pair) for position, pair in enumerate(pairs))
    return levels, tuple(slope if is_flow else _output_form(config, level) for level in levels[:-1])


def _output_form(config: Any, level: Level) -> Form:
    prediction = config.get("prediction_type", "epsilon")
    if prediction in ("sample", "original_sample"):
        return DATA
    if "sigma_data" in config:  # the raw output F of a preconditioned network, or −F
        sign, spread = 1 if prediction == "epsilon" else -1, config["sigma_data"]
        norm = math.hypot(level.sigma, spread)
        return Form(sign * level.sigma / (spread * norm), -sign * spread / norm)
    return NOISE if prediction == "epsilon" else Form(-level.sigma / level.norm, level.alpha / level.norm)


def _threshold(config: Any) -> Threshold | None:
    if config.get("thresholding"):
        limit = config.get("sample_max_value", 1.0)
        return StaticClamp() if limit == 1 else DynamicThreshold(config["dynamic_thresholding_ratio"], limit)
    return StaticClamp(config.get("clip_sample_range", 1.0)) if config.get("clip_sample") else None
