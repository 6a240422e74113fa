"""Noticing that a state is not the one that the sampler made, from a few of its values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from expsamplers.core.host_run import HostRun
from expsamplers.core.levels import DATA
from expsamplers.core.schedules import Array

_VALUES = 1024
_ORDER = 4  # of the highest multistep method that a loop over plain sigmas may use


class EditWatch:
    """It repeats the sampler's step on a sketch of the latent, at the cost of one small read from the device."""

    def __init__(self, runs: Sequence[HostRun], x: Tensor) -> None:
        """`runs` has an entry for each output that the sampler takes. They differ only in their matrices."""
        self._run, self._stepping = runs[0], runs[0].measured
        self._steppings = [run.measured for run in runs]
        self._stride = x.numel() // _VALUES | 1  # odd, so as not to stay in one column of the picture
        self._shape, self._rounding = x.shape, torch.finfo(x.dtype).eps
        self._states = [self._sketch(x).to("cpu", torch.float32, copy=True).numpy()]
        self._given = np.zeros((len(runs), self._run.calls, len(self._states[0])), np.float32)

    def _sketch(self, x: Tensor) -> Tensor:
        mean = x if x.shape == self._shape else x.chunk(2, 1)[0]  # without any learned variance
        return mean.detach().reshape(-1)[:: self._stride]

    def remember(self, outputs: Sequence[Tensor]) -> None:
        """Take note of what the sampler is given."""
        self._rounding = max(self._rounding, torch.finfo(outputs[0].dtype).eps)
        self._outputs = [self._sketch(output).clone() for output in outputs]

    def is_edited(self, call: int, x: Tensor) -> bool:
        """Whether `x`, the state at that call, does not follow from the earlier calls. Inpainting is no edit."""
        run, step = self._run, call - 1
        sketches = torch.stack([self._sketch(x), *self._outputs]).to("cpu", torch.float32).numpy()
        of_x, of_output = run.forms[step].convert(DATA, run.levels[step])
        self._given[:, step] = of_x * self._states[-1] + of_output * sketches[1:]
        residual = sketches[0] - self._expected(step)
        self._states.append(sketches[0])
        if run.clamp:  # what is clipped does not step linearly
            residual[np.abs(self._given[0, step]) >= (0.999 * run.clamp if run.clamp < math.inf else 0)] = 0
        slack = (1e-3 + 4 * self._rounding) * float(np.abs(sketches[0]).max())
        return not (self._is_plain(residual, step, slack) or self._is_inpainting(call, residual, slack))

    def _expected(self, step: int) -> Array:
        """x_{k+1} as kept·x_k and a remainder, so that an earlier edit is not counted again."""
        start, kept = self._stepping.start, float(self._stepping.kept[step])
        expected = (
            kept * self._states[-1] + float(start[step] - kept * (start[step - 1] if step else 1)) * self._states[0]
        )
        for stepping, given in zip(self._steppings, self._given, strict=True):
            weights = stepping.weights[step] - (kept * stepping.weights[step - 1] if step else 0)
            expected += weights[: step + 1].astype(np.float32) @ given[: step + 1]
        return expected

    def _is_plain(self, residual: Array, step: int, slack: float, where: Any = slice(None)) -> bool:
        """Whether rounding, the sampler's noise or an unknown sampler's higher terms explain the residual."""
        residual = residual[where]
        if noise := self._stepping.noise[step]:
            chance = 5 / math.sqrt(len(residual))
            is_centred = abs(residual.mean()) < chance * noise + slack
            is_small = math.sqrt(residual @ residual / len(residual)) < (1.2 + chance) * noise + slack
            return bool(is_centred and is_small and np.abs(residual).max() < 7 * noise + slack)
        if np.abs(residual).max() <= slack:
            return True
        if self._stepping.is_measured or not step:
            return False
        # Any multistep method is Euler's step plus differences of its latest predictions.
        differences = np.diff(self._given[0, max(0, step - _ORDER) : step + 1][:, where], axis=0).T
        return bool(np.abs(residual - differences @ np.linalg.lstsq(differences, residual)[0]).max() <= slack)

    def _is_inpainting(self, call: int, residual: Array, slack: float) -> bool:
        """Inpainting overwrites a part of the latent with α·picture + σ·noise, for one picture and one noise."""
        if call < 3:  # two states show no such path yet, and the model is called soon in any case
            untouched = np.abs(residual) <= slack + 3 * self._stepping.noise[call - 1]
            return call + 1 < self._run.calls and bool(untouched.mean() > 0.05)
        levels = np.array([level[1:] for level in self._run.levels[call - 2 : call + 1]])
        weights = np.linalg.lstsq(levels[:2].T, levels[2])[0]
        is_free = np.abs(weights @ self._states[-3:-1] - self._states[-1]) > slack / 30
        return bool(is_free.any()) and self._is_plain(residual, call - 1, slack, is_free)
