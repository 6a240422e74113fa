import pytest
import testbench

PUBLISHED = {
    ("euler_t", "linspace"): {8: 1.164e-01, 16: 3.015e-02, 32: 1.059e-02, 64: 5.673e-03, 128: 3.593e-03},
    ("ddim", "logsnr"): {8: 1.265e-02, 16: 4.737e-03, 32: 2.063e-03, 64: 9.624e-04, 128: 4.650e-04},
    ("dpm_2", "logsnr"): {8: 5.940e-02, 16: 5.012e-03, 32: 6.528e-04, 64: 1.411e-04, 128: 3.655e-05},
    ("euler_t", "logsnr"): {32: 2.787e-03},
    ("ddim", "linspace"): {32: 1.143e-03},
}


def test_the_bench_gives_the_published_values():
    error = testbench.make_error()
    for pair, values in PUBLISHED.items():
        assert {calls: error(*pair, calls) for calls in values} == pytest.approx(values, rel=0.01)
