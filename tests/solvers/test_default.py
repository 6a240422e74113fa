"""The default sampler's error on a trained network, which no toy shows."""

import pytest
from support import small_error


@pytest.mark.parametrize(
    ("kind", "guidance", "steps", "measured"),
    [
        ("epsilon", 1.0, 10, 0.00644),
        ("epsilon", 7.5, 7, 0.132),
        ("epsilon", 7.5, 12, 0.0353),
        ("linear", 1.0, 10, 0.0103),
        ("linear", 7.5, 7, 0.152),
        ("linear", 7.5, 12, 0.0541),
        ("flow", 1.0, 10, 0.0114),
        ("flow", 7.5, 7, 0.143),
        ("flow", 7.5, 12, 0.0497),
    ],
)
def test_the_error_of_each_tuning_is_pinned(kind, guidance, steps, measured):
    assert small_error(kind, guidance, steps) < 1.1 * measured
