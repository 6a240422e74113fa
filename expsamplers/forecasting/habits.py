"""The constants of the default forecast. `scripts/tune_forecast.py` chooses the values."""

from typing import NamedTuple


class Habits(NamedTuple):
    """A tilt is how much sooner a forecast calls the model than our own sampler would; see `pattern`.

    Attributes:
        large_flow_tilt, small_flow_tilt: That of a run from pure noise, on large and on small latents.
        large_tilt, small_tilt: That of any other run.
        curvature: The greatest share of the second difference at high noise. There, x0 magnifies an ε model's error.
        correction: What the longest step over which a revision is trusted is multiplied by.
        few_calls: With at most this many, a guided run on a small latent holds x0. It is too stiff for any slope.
        excess_variance: Of the part of a picture that a sampler clips. Below that noise, clipping soon removes it.
    """

    large_flow_tilt: float = -0.5
    small_flow_tilt: float = 0.0
    large_tilt: float = 1.0
    small_tilt: float = 0.0
    curvature: float = 0.3
    correction: float = 3.0
    few_calls: int = 7
    excess_variance: float = 4.0


HABITS = Habits()
