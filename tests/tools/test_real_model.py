"""On google/ddpm-cifar10-32. Run with `pytest -m real_model`."""

import numpy as np
import pytest
from measures import mean_error
from PIL import Image
from support import command
from workloads import cifar
from workloads.settings import Setting
from workloads.user_runs import UserRun, results

import expsamplers as es
from expsamplers.calibration.samplers import our_samplers
from expsamplers.tools.pipeline_workload import PipelineWorkload

pytestmark = pytest.mark.real_model


def test_generate_makes_smooth_and_varied_pictures(tmp_path):
    assert command("generate", "--num-images", 4, "--steps", 10, "--out", tmp_path) == 0
    images = np.array([np.asarray(Image.open(path)) for path in tmp_path.glob("[0-9]*.png")], dtype=float)
    assert images.shape == (4, 32, 32, 3)
    assert images.std(0).mean() > 20
    assert np.abs(np.diff(images, axis=1)).mean() < images.std() / 2  # noise would give more than the deviation


def test_the_default_beats_dpmpp_2m_karras():
    workload = PipelineWorkload(cifar.load(), [{"batch_size": 4}], 2000)
    reference = workload.run(workload.reference, 60).latents
    popular = next(sampler for sampler in workload.rivals if sampler.name == "DPM++ 2M Karras")
    ours, stock = (mean_error(workload.run(each, 10).latents, reference) for each in (our_samplers()[0], popular))
    assert ours < stock


def test_a_forecast_of_the_models_own_clipping_ddim_beats_fewer_steps():
    run = UserRun(Setting("cifar", "epsilon", 1), "clipping DDIM", 50)
    pipe, (call,) = run.pipeline(), run.calls(1, 3, for_test=False)
    own, fewer = (results(pipe, call, 2000, steps) for steps in (50, 17))
    with es.forecast(pipe, 3):
        assert mean_error(results(pipe, call, 2000), own) < 0.45 * mean_error(fewer, own)
