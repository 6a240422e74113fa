import json
import math
import shutil

import diffusers
import numpy as np
import pytest
import torch
import transformers
from measures import fine_amplitude, mean_error
from support import mixture, noise
from tiny_pipelines import BUILDERS, run

import expsamplers as es
from expsamplers.calibration.metrics import calls_saved
from expsamplers.tools.fingerprint import fingerprint
from expsamplers.tools.pipeline_workload import PipelineWorkload


def compare(pipe, call, **options):
    return es.compare(
        pipe, **{"steps": 2, "calls": [call], "baseline_steps": 3, "reference_steps": 8, "progress": False} | options
    )


def test_calls_saved_interpolates_on_logarithmic_axes():
    second_order = {calls: calls**-2.0 for calls in (4, 10, 40)} | {2: math.inf}
    assert calls_saved(20**-2, 8, second_order) == (pytest.approx(2.5), "")
    assert calls_saved(1e-9, 8, second_order) == (5, ">")
    assert calls_saved(1.0, 8, second_order) == (0.5, "<")


def test_error_is_a_mean_over_images_and_detail_sees_blur():
    x = noise(2, 3, 16, 16)
    assert mean_error(x + torch.tensor([1.0, 3.0]).view(2, 1, 1, 1), x) == pytest.approx(2)
    assert mean_error(x * math.nan, x) == math.inf
    assert float(fine_amplitude(x + 5) / fine_amplitude(x)) == pytest.approx(1, abs=1e-4)
    assert fine_amplitude(torch.nn.functional.avg_pool2d(x, 3, 1, 1)) < 0.5 * fine_amplitude(x)


@pytest.mark.parametrize(
    ("name", "count"), [("ddpm", 23), ("flux", 26), ("qwen_image", 26), ("z_image", 21), ("wan", 21)]
)
def test_every_stock_setting_runs_and_is_another_sampler(name, count):
    pipe, call = BUILDERS[name]()
    workload = PipelineWorkload(pipe, [call], 1000)
    assert len({workload.run(sampler, 5).latents.sum().item() for sampler in workload.rivals[1:]}) == count


def test_the_first_rival_is_the_users_own_scheduler_also_after_a_swap():
    pipe, call = BUILDERS["wan"]()
    pipe.scheduler = stock = diffusers.UniPCMultistepScheduler.from_config(pipe.scheduler.config, flow_shift=5.0)
    expected = run(pipe, call, seed=1000, num_inference_steps=3)
    assert torch.equal(compare(pipe, call).results.baseline.latents, expected)
    assert pipe.scheduler is stock
    es.attach(pipe)
    results = compare(pipe, call).results
    assert torch.equal(results.baseline.latents, expected)
    assert "UniPC-2 shift 5" in {each.sampler for each in results.stock}


def test_the_reference_of_a_flow_with_a_terminal_shift_is_converged():
    pipe, call = BUILDERS["qwen_image"]()
    pipe.scheduler.register_to_config(shift_terminal=0.1)
    workload = PipelineWorkload(pipe, [call], 0)
    scheduler = es.attach(pipe, **workload.reference.options)
    run(pipe, call, num_inference_steps=20)
    assert scheduler.sigmas[-2] < 0.5 / 20  # where the logistic grid ends


def test_a_bare_model_is_compared_and_the_result_prints_shows_and_saves(tmp_path):
    schedule = es.ContinuousVP()
    model, options = mixture(schedule), {"schedule": schedule, "like": noise(16, 3, 4, 4), "progress": False}
    comparison = es.compare(model, [5, 10], baseline="Euler Karras", baseline_steps=20, **options)
    results, x = comparison.results, noise(16, 3, 4, 4, seed=1000)
    errors = (es.sample(model, x, schedule=schedule, steps=10) - results.reference).flatten(1).square().mean(1).sqrt()
    row = json.loads(comparison.save(tmp_path)[0].read_text())["ours"][1]
    assert (row["error"], row["worst_error"]) == pytest.approx((errors.mean().item(), errors.max().item()))
    assert row["error_interval"][0] < row["error"] < row["error_interval"][1] < row["worst_error"]
    assert f"{100 * (row['error'] / results.baseline.error - 1):+.0f}%" in str(comparison)
    assert "<table>" in comparison._repr_html_()
    assert len({*comparison.save(tmp_path), *comparison.save(tmp_path), *tmp_path.iterdir()}) == 6


def test_each_row_of_the_sheet_has_its_own_pictures_and_perceptual_distance(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    # With the usual small weights, its features would differ only by rounding.
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes, initializer_range=0.5)).save_pretrained(tmp_path)
    pipe, call = BUILDERS["pixart"]()
    comparison = compare(pipe, call, baseline_steps=12, reference_steps=20, perceptual=str(tmp_path))
    workload, rows = PipelineWorkload(pipe, [call], 1000), comparison.results.shown()
    pictures = {np.asarray(workload.pictures(row.latents, 1)[0]).tobytes() for row in rows}
    assert len(pictures) == len(set(comparison.results.perceptual.values())) == len(rows)
    assert "Perceptual distance" in str(comparison)


def test_the_cache_is_used_and_a_damaged_entry_is_made_again(tmp_path):
    (pipe, call), calls = BUILDERS["sd3"](), []
    errors = [each.error for each in compare(pipe, call, cache=tmp_path).results.stock]
    pipe.transformer.register_forward_hook(lambda *_: calls.append(1))
    workload = PipelineWorkload(pipe, [call], 1000, tmp_path / "own")
    first = workload.run_cached(workload.reference, 4)
    (file,) = (tmp_path / "own").iterdir()
    intact = file.read_bytes()
    for content, expected in (
        (intact, 0),
        (b"", 4),
        (intact[:-9], 4),
        (intact[:-200] + b"\xff" * 100 + intact[-100:], 4),
    ):
        file.write_bytes(content)
        calls.clear()
        assert torch.equal(workload.run_cached(workload.reference, 4).latents, first.latents)
        assert len(calls) == expected
    assert errors == [each.error for each in compare(*BUILDERS["sd3"](), cache=tmp_path).results.stock]


@pytest.mark.parametrize(
    "change",
    [
        lambda pipe: pipe.text_encoder.get_input_embeddings().weight.data[7, 3].add_(0.01),
        lambda pipe: pipe.unet.register_to_config(flip_sin_to_cos=False),
        lambda pipe: pipe.unet.enable_freeu(0.9, 0.2, 1.2, 1.4),
        lambda pipe: pipe.tokenizer.add_tokens(["fox"]),
        lambda pipe: pipe.scheduler.register_to_config(beta_end=0.02),
    ],
)
def test_a_models_fingerprint_follows_its_content_and_nothing_else(change, text_model, tmp_path):
    pipe, moved = (
        diffusers.DiffusionPipeline.from_pretrained(each)
        for each in (text_model, shutil.copytree(text_model, tmp_path / "m"))
    )
    moved("a fox", num_inference_steps=1)
    assert fingerprint(pipe) == fingerprint(moved)
    change(moved)
    assert fingerprint(pipe) != fingerprint(moved)
