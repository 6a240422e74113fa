"""The default sampler's error on a trained network, which no toy shows."""

import pytest
from support import small_error


@pytest.mark.parametrize(
    ("kind", "guidance", "steps", "measured"),
    [
        ("epsilon", 1.0, 10, 0.00698),
        ("epsilon", 7.5, 7, 0.218),
        ("epsilon", 7.5, 12, 0.078),
        ("linear", 1.0, 10, 0.0123),
        ("linear", 7.5, 7, 0.209),
        ("linear", 7.5, 12, 0.0901),
        ("flow", 1.0, 10, 0.023),
        ("flow", 7.5, 7, 0.167),
        ("flow", 7.5, 12, 0.0563),
    ],
)
def test_the_error_of_each_tuning_is_pinned(kind, guidance, steps, measured):
    assert small_error(kind, guidance, steps) < 1.1 * measured
