import math

import pytest
import torch
from support import noise
from tiny_pipelines import BUILDERS

from expsamplers.evaluation.comparison import Benchmark
from expsamplers.evaluation.metrics import calls_saved, detail_ratio, mean_error
from expsamplers.evaluation.samplers import our_samplers, stock_samplers
from expsamplers.evaluation.workload import Workload


def workload(name, cache=None):
    pipe, call = BUILDERS[name]()
    return Workload(pipe, [call], 1000, cache)


def test_calls_saved_interpolates_on_logarithmic_axes():
    second_order = {calls: calls**-2.0 for calls in (4, 10, 40)} | {2: math.inf}
    assert calls_saved(20**-2, 8, second_order) == (pytest.approx(2.5), "")
    assert calls_saved(1e-9, 8, second_order) == (5, ">")
    assert calls_saved(1.0, 8, second_order) == (0.5, "<")


def test_error_is_a_mean_over_images_and_detail_sees_blur():
    x = noise(2, 3, 16, 16)
    assert mean_error(x + torch.tensor([1.0, 3.0]).view(2, 1, 1, 1), x) == pytest.approx(2)
    assert mean_error(x * math.nan, x) == math.inf
    assert detail_ratio(x + 5, x) == pytest.approx(1, abs=1e-4)
    assert detail_ratio(torch.nn.functional.avg_pool2d(x, 3, 1, 1), x) < 0.5


def test_the_stock_settings_all_differ():
    bench = workload("ddpm")
    results = {bench.run(sampler, 5).latents.sum().item() for sampler in stock_samplers(bench.config)}
    assert len(results) == 18


def test_the_cache_is_used_until_the_weights_change(tmp_path):
    bench, calls = workload("flux", tmp_path), []
    bench.pipe.transformer.register_forward_hook(lambda *_: calls.append(1))
    benchmark = Benchmark(bench, our_samplers(), [2], reference_steps=30)
    first = benchmark.run(progress=False)
    assert "Euler dynamic shift" in {measured.sampler for measured in first.stock}
    assert any("DPM++" in name for name in first.failures)  # it refuses the sigmas that FLUX sends
    calls.clear()
    assert [each.error for each in benchmark.run(progress=False).stock] == [each.error for each in first.stock]
    assert len(calls) == 2

    retrained = workload("flux", tmp_path)
    assert retrained.is_cached(stock_samplers(bench.config)[0], 2)
    retrained = workload("flux", tmp_path)
    next(retrained.pipe.transformer.parameters()).data.mul_(1.01)
    assert not retrained.is_cached(stock_samplers(bench.config)[0], 2)
