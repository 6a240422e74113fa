"""The rule for few steps.

A distilled student was taught to cross whole steps on its own levels, and extrapolation spoils that. Nothing in a
request tells it from an ordinary model, least of all under a LoRA. The user's own sampler is safe for both.
"""

from expsamplers.core.schedules import FlowMatching, Schedule

MOST_CALLS = 9  # Z-Image-Turbo's advice
MOST_GUIDANCE = 2.0

DECLARED = "the model is distilled"
POSSIBLE = (
    "a run this short and without real guidance could be a distilled model's. "
    "If the model is an ordinary one, distilled=False or a calibration brings the gain"
)
NOTHING_TO_SKIP = (
    "a run this short and without real guidance could be a few-step model's, which has nothing to skip. "
    "If the model is an ordinary one, more steps or a calibration bring the gain"
)
NOT_CALIBRATED = (
    "this looks like a model that is distilled for few steps. It predicts whole steps, and a calibration would spoil it"
)


def is_like_schnell(schedule: Schedule, guidance: float | None) -> bool:
    """An ordinary text model needs guidance, and a shift too if it is a flow."""
    return isinstance(schedule, FlowMatching) and abs(schedule.shift - 1) < 1e-3 and could_be_student(0, guidance)


def could_be_student(calls: int, guidance: float | None) -> bool:
    """An unknown guidance scale may be none."""
    return calls <= MOST_CALLS and (guidance is None or guidance <= MOST_GUIDANCE)
