"""The rule for few steps.

A distilled student was taught to cross whole steps on its own levels, and extrapolation spoils that. Nothing in a
request tells it from an ordinary model, least of all under a LoRA. The user's own sampler is safe for both.
"""

MOST_CALLS = 9  # Z-Image-Turbo's advice
MOST_GUIDANCE = 2.0

DECLARED = "the model is distilled"
POSSIBLE = (
    "a run this short and without real guidance could be a distilled model's. "
    "If the model is an ordinary one, distilled=False or a calibration brings the gain"
)


def could_be_student(calls: int, guidance: float | None) -> bool:
    """An unknown guidance scale may be none."""
    return calls <= MOST_CALLS and (guidance is None or guidance <= MOST_GUIDANCE)
