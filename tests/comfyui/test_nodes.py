"""The nodes against a stand-in for ComfyUI. test_real_comfyui.py runs them in ComfyUI itself."""

import queue
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from k_hosts import CONST, Denoiser, readable, sample_euler, sampled
from support import noise, rms, toy_calibration

import expsamplers as es
from expsamplers.comfyui import NODE_CLASS_MAPPINGS
from expsamplers.comfyui.text import show

SAMPLER, FORECAST, CALIBRATE = (NODE_CLASS_MAPPINGS[name]() for name in ("ExpSampler", "ExpForecast", "ExpCalibrate"))
FIT = NODE_CLASS_MAPPINGS["ExpCalibrateForecast"]()


def simple_sigmas(sampling, name, steps):
    return es.k_sigmas(steps, flow=True, shift=sampling.schedule.shift, grid=name)


@pytest.fixture
def host(monkeypatch, tmp_path):
    shown, ratios = [], []

    def sample_custom(model, x, cfg, sampler, sigmas, *_, **__):
        return sampler.sampler_function(Denoiser(model.get_model_object(""), cfg), x, sigmas, extra_args={})

    parts = {
        "samplers": {
            "calculate_sigmas": simple_sigmas,
            "KSAMPLER": lambda function, *_: SimpleNamespace(
                sampler_function=function, extra_options={}, inpaint_options={}
            ),
        },
        "sample": {
            "sample_custom": sample_custom,
            "prepare_noise": lambda latent, seed: noise(*latent.shape, seed=seed),
            "fix_empty_latent_channels": lambda model, latent, **given: ratios.append(given) or latent,
            "ratios": ratios,
        },
        "utils": {"ProgressBar": lambda total: SimpleNamespace(update_absolute=lambda *_: None)},
        "model_management": {"throw_exception_if_processing_interrupted": lambda: None},
    }
    modules = {f"comfy.{name}": SimpleNamespace(**part) for name, part in parts.items()}
    server = SimpleNamespace(
        instance=SimpleNamespace(send_progress_text=lambda text, node: shown.append(readable(text)))
    )
    modules["comfy"] = SimpleNamespace(**{name: modules[f"comfy.{name}"] for name in parts})
    modules |= {"folder_paths": SimpleNamespace(models_dir=tmp_path), "server": SimpleNamespace(PromptServer=server)}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return shown


def model_with(shift):
    return SimpleNamespace(get_model_object=lambda name: CONST(shift))


def test_the_sampler_node_reads_the_shift_and_follows_the_rule_for_few_steps(host):
    _, sigmas = sampled(*SAMPLER.build(model_with(8.0), 4, node_id=1), shift=8.0)
    assert sigmas == pytest.approx(es.k_sigmas(4, flow=True, shift=8.0, guidance=4.0)[:-1].tolist())
    sampler, offered = SAMPLER.build(model_with(1.0), 4, node_id=1)
    result, sigmas = sampled(sampler, offered, shift=1.0, cfg=1.0)
    assert (sigmas, "distilled" in host[-1]) == ([1, 0.75, 0.5, 0.25], True)
    torch.testing.assert_close(result, sample_euler(Denoiser(CONST(1.0), 1.0), noise(2, 3, 4, 4), offered))
    assert sampled(sampler, torch.tensor([1, 0.875, 0.5, 0]))[1] == [1, 0.875, 0.5]


def test_a_calibration_is_saved_listed_and_run_and_keeps_a_masked_region(host, always_keep):
    for _ in range(2):
        CALIBRATE.calibrate(model_with(3.0), [], [], {"samples": torch.zeros(2, 3, 4, 4)}, 4.0, "mine", 5, 4, node_id=1)
    assert SAMPLER.INPUT_TYPES()["required"]["calibration"] == (["none", "mine-2.json", "mine.json"],)
    mask = torch.tensor([0.0, 0.0, 1.0, 1.0])
    result, _ = sampled(*SAMPLER.build(model_with(3.0), 5, 1.0, "mine.json", node_id=1), denoise_mask=mask)
    assert (host[-1].startswith("Ran the fitted plan"), rms(result[..., :2])) == (True, 0)


@pytest.mark.parametrize("denoise", [0.25, 0.5])
def test_denoise_gives_the_end_of_a_longer_run(host, denoise):
    _, sigmas = SAMPLER.build(model_with(3.0), 5, denoise)
    assert torch.equal(sigmas, simple_sigmas(CONST(3.0), "simple", int(5 / denoise))[-6:])


@pytest.mark.parametrize(("speedup", "calls"), [(2, 12), (4, 6)])
def test_the_forecast_node_follows_its_speedup_and_shows_the_miss(host, speedup, calls):
    stock = sys.modules["comfy.samplers"].KSAMPLER(sample_euler)
    (inner,) = FORECAST.build(stock, 3.0)
    _, sigmas = sampled(*FORECAST.build(inner, speedup, node_id=1), simple_sigmas(CONST(3.0), "simple", 24))
    assert (len(sigmas), stock.sampler_function) == (calls, sample_euler)
    assert re.fullmatch(rf"Made {calls} of 24 calls Miss: [\d.]+, [\d.]+ Plan: the default forecast.*", host[-1])


def test_a_forecast_is_fitted_saved_and_run(host, always_keep):
    stock, sigmas = sys.modules["comfy.samplers"].KSAMPLER(sample_euler), simple_sigmas(CONST(3.0), "simple", 24)
    latent = {"samples": torch.zeros(2, 3, 4, 4), "downscale_ratio_spacial": 8}
    FIT.calibrate(model_with(3.0), [], [], stock, sigmas, latent, 4.0, 3.0, "mine", 8, node_id=1, positive_2=[])
    assert re.match(r"9 in 10 reach [\d.]+ dB Saved mine.json", host[-1])
    _, called = sampled(*FORECAST.build(stock, 3.0, "mine.json", 1), sigmas)
    assert (len(called), "Plan: the fitted forecast" in host[-1]) == (8, True)
    assert sys.modules["comfy.sample"].ratios == [{"downscale_ratio_spacial": 8}]


@pytest.mark.parametrize("name", ["../outside", "/absolute", "a\\b", "..", "C:x", ""])
def test_no_typed_name_leaves_the_folder(host, name, tmp_path):
    toy_calibration().save(tmp_path / "outside.json")
    with pytest.raises(ValueError, match="name"):
        CALIBRATE.calibrate(model_with(3.0), [], [], {}, 4.0, name)
    with pytest.raises(ValueError, match="no calibration named"):
        SAMPLER.build(model_with(3.0), 5, 1.0, f"{name}.json")


def test_a_nodes_text_is_sent_again_after_its_job_has_ended(monkeypatch):
    running, sent = {7: "job"}, queue.Queue()
    server = SimpleNamespace(
        send_progress_text=lambda text, node: sent.put((text, node, bool(running))),
        prompt_queue=SimpleNamespace(currently_running=running),
    )
    monkeypatch.setitem(sys.modules, "server", SimpleNamespace(PromptServer=SimpleNamespace(instance=server)))
    show("5", "Made 10 of 30 calls")
    running.clear()
    assert [sent.get(timeout=30) for _ in range(2)] == [("Made 10 of 30 calls", "5", each) for each in (True, False)]
