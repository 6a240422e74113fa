"""`HostRun`: the user's run, as its host tells it. Every rule about a run reads this record, and nothing else."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from expsamplers.core.levels import Form, Level
from expsamplers.core.schedules import FlowMatching, Schedule
from expsamplers.core.stepping import Stepping

FEW_STEPS = 9  # Z-Image-Turbo's advice
MOST_CALLS = 4000  # a forecast's matrices grow with the square of this
_WEAK_GUIDANCE = 2.0
_NOISY_SHARE = 0.5  # of the reverse SDE's noise: from here on, a sampler is nearer to that than to the ODE
_RESTART = 1.5  # Karras's churn raises σ by √2 at most

DECLARED = "the model is distilled"
POSSIBLE = (
    "a run this short and without real guidance could be a distilled model's. "
    "If the model is an ordinary one, distilled=False or a calibration brings the gain"
)
FEW_STEP_SAMPLER = "the sampler is for a few-step model, so there is nothing to skip"
NOT_CALIBRATED = (
    "this looks like a model that is distilled for few steps. It predicts whole steps, and a calibration would spoil it"
)


@dataclass(frozen=True)
class HostRun:
    """The fields from `levels` on describe the host's own sampler, and are empty where ours replaces it.

    Attributes:
        steps: The steps that this run was asked to take. Heun and PNDM make more calls than that.
        whole_steps: Those of all stages together, if this run is one stage of several.
        guidance: The scale of classifier-free guidance, where 1 is none. None if unknown.
        size: The number of values in one sample.
        is_distilled: What the user or the checkpoint says. None if neither does.
        has_students: Whether models of this kind are often distilled for few steps, as text models are.
        levels: Of each model call, at the scale at which the sampler carries its samples, and then of the end.
        forms: What each call's output means.
        step_numbers: The step that each call belongs to, as the host's callbacks count.
        top: The highest σ/α of the model's schedule, of which an edit runs only a part.
        stepping: What the sampler does with each x0.
        clamp: The limit to which it clips each x0, or ∞ for dynamic thresholding.
        embedded_guidance: A scale that is only an input of the network, as in FLUX.
        is_masked: Whether a part of the picture is kept, as in inpainting.
        breaks: The calls from which another network runs.
        obstacle: Why no call can be skipped, if the host found a cause.
    """

    steps: int
    whole_steps: int | None = None
    guidance: float | None = None
    size: int | None = None
    is_distilled: bool | None = None
    has_students: bool = False
    levels: tuple[Level, ...] = ()
    forms: tuple[Form, ...] = ()
    step_numbers: tuple[int, ...] = ()
    top: float = math.inf
    stepping: Stepping | None = None
    clamp: float | None = None
    embedded_guidance: float | None = None
    is_masked: bool = False
    breaks: tuple[int, ...] = ()
    obstacle: str | None = None

    @property
    def calls(self) -> int:
        """The model calls that the host makes by itself."""
        return len(self.levels) - 1

    @property
    def is_short(self) -> bool:
        """The rule for few steps.

        A distilled student was taught to cross whole steps on its own levels, and extrapolation spoils that. Nothing
        in a run tells it from an ordinary model, least of all under a LoRA. The user's own sampler is safe for both.
        """
        return (self.whole_steps or self.steps) <= FEW_STEPS

    @property
    def is_guided(self) -> bool:
        """An unknown scale may be none."""
        return (self.guidance or 1) > _WEAK_GUIDANCE

    def student_cause(self, is_calibrated: bool) -> str | None:
        """Why our sampler must not extrapolate on this run, if it must not."""
        if self.is_distilled is not None:
            return DECLARED if self.is_distilled else None
        return POSSIBLE if self.has_students and self.is_short and not (self.is_guided or is_calibrated) else None

    def is_like_schnell(self, schedule: Schedule) -> bool:
        """An ordinary text model needs guidance, and a shift too if it is a flow."""
        return isinstance(schedule, FlowMatching) and abs(schedule.shift - 1) < 1e-3 and not self.is_guided

    @property
    def measured(self) -> Stepping:
        """`stepping`, of a run that has no `skipping_obstacle`."""
        assert self.stepping
        return self.stepping

    @cached_property
    def skipping_obstacle(self) -> str | None:
        """Why a forecast must leave this run as it is, whatever a calibration says."""
        if self.is_distilled:
            return f"{DECLARED}, so there is nothing to skip"
        if self.obstacle:
            return self.obstacle
        if self.measured.forgets_its_path:
            return FEW_STEP_SAMPLER
        ratios = np.array([level.ratio for level in self.levels[:-1]])
        climbs = (ratios[1:] > _RESTART * ratios[:-1]) & (self.measured.noise[:-1] > 0)
        if climbs.any() or ratios[-1] > ratios[0]:
            return "the sampler climbs to higher noise levels"
        return None

    @cached_property
    def adds_noise(self) -> bool:
        """The reverse SDE renews the share 1 − (r′/r)² of the noise's variance in a step from σ/α = r to r′."""
        ratios, sigmas = np.array([(min(level.ratio, 1e6), level.sigma) for level in self.levels[:-1]]).T
        lowest = np.minimum.accumulate(ratios)
        renewed = (self.measured.noise[:-1] / sigmas[1:]) ** 2
        return bool(renewed.sum() > _NOISY_SHARE**2 * (1 - (lowest[1:] / lowest[:-1]) ** 2).sum())

    @property
    def scale(self) -> float | None:
        """How strongly the run is guided, in either way."""
        return self.guidance and max(1.0, self.guidance) * max(1.0, self.embedded_guidance or 1.0)
