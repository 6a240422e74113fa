"""The checkpoints that people have, and the flags that differ from pipeline to pipeline."""

import diffusers
import huggingface_hub.errors
import local_models
import pytest
import torch
from support import command
from tiny_pipelines import BUILDERS, UNUSUAL

from expsamplers.cli import loading, model_options

CPU = torch.device("cpu")


def load(name, variant=None, config=None):
    return loading.load_pipeline(str(name), variant, config and str(config), CPU, None)


def assert_same_weights(pipe, other):
    for name in ("unet", "vae", "text_encoder"):
        torch.testing.assert_close(*(getattr(each, name).state_dict() for each in (pipe, other)))


def test_a_single_file_loads_with_the_facts_that_it_marks(text_model, tmp_path, monkeypatch):
    file = local_models.single_file(text_model, tmp_path / "model.safetensors", "v_pred", "ztsnr")
    pipe = load(file, config=text_model)
    assert_same_weights(pipe, load(text_model))
    assert (pipe.scheduler.config.prediction_type, pipe.scheduler.config.rescale_betas_zero_snr) == (
        "v_prediction",
        True,
    )
    monkeypatch.setitem(
        diffusers.loaders.single_file_utils.DIFFUSERS_DEFAULT_PIPELINE_PATHS,
        "v1",
        {"pretrained_model_name_or_path": str(text_model)},
    )
    assert command("generate", "--model", file, "--prompt", "a fox", "--steps", 2, "--out", tmp_path) == 0


def test_the_only_variant_is_found_unasked(text_model, tmp_path):
    pipe = load(text_model)
    pipe.save_pretrained(tmp_path, variant="fp16")
    assert_same_weights(load(tmp_path), pipe)
    pipe.save_pretrained(tmp_path, variant="ema")
    with pytest.raises(ValueError, match="ema, fp16; choose one with --variant"):
        load(tmp_path)
    assert_same_weights(load(tmp_path, "ema"), pipe)


def test_loras_are_merged_at_their_weights(text_model, tmp_path, capsys):
    def weight(pipe):
        return pipe.unet.mid_block.attentions[0].transformer_blocks[0].attn1.to_v.weight

    pipe, lora = load(text_model), local_models.lora_file(tmp_path / "lora.safetensors")
    loading.apply_loras(pipe, [(str(lora), 0.5), (str(lora), 1.0)])
    torch.testing.assert_close(weight(pipe), weight(load(text_model)) + 1.5 * 0.2)
    job = ["generate", "--model", text_model, "--prompt", "a fox", "--steps", 1, "--out", tmp_path, "--lora"]
    assert command(*job, f"{lora}:0.5") == command(*job, lora) == 0  # another weight is another picture
    assert command(*job, local_models.lora_file(tmp_path / "other.safetensors", "transformer.blocks.0.to_v")) == 1
    assert "none of its layers" in capsys.readouterr().err


class Gated(huggingface_hub.errors.GatedRepoError):
    def __init__(self):
        pass


@pytest.mark.parametrize(
    ("cause", "advice"),
    [(Gated(), "hf auth login"), (ModuleNotFoundError(name="torchvision.io"), "pip install torchvision`")],
)
def test_a_wrapped_error_says_what_to_do(cause, advice, monkeypatch):
    def fail(*_):
        raise OSError("not a valid model identifier") from cause

    monkeypatch.setattr(diffusers.DiffusionPipeline, "load_config", fail)
    with pytest.raises(ValueError, match=advice):
        load("someone/model")


def options_for(pipe, **given):
    names = ("model", "variant", "config", "lora", "prompts", "negative_prompt", "width", "height", "device", "dtype")
    options = model_options.ModelOptions(**dict.fromkeys(names) | given, prompt="a fox", offload=False)
    options.pipe = pipe
    return options


@pytest.mark.parametrize(
    ("name", "negative", "guidance", "expected", "effective"),
    [
        ("flux", None, 2.0, {"guidance_scale": 2.0}, 1),
        ("flux", "blur", None, {"true_cfg_scale": 3.5, "negative_prompt": ["blur"]}, 3.5),
        ("flux", "blur", 2.0, {"true_cfg_scale": 2.0, "negative_prompt": ["blur"]}, 2),
        ("qwen_image", None, 4.0, {"true_cfg_scale": 4.0, "negative_prompt": [" "]}, 4),
        ("qwen_image", None, None, {}, 1),
    ],
)
def test_guidance_flags_do_what_was_typed(name, negative, guidance, expected, effective):
    pipe, _ = BUILDERS[name]()
    pipe.transformer.register_to_config(guidance_embeds=name == "flux")
    options = options_for(pipe, negative_prompt=negative)
    call = options.call(["a fox"], guidance)
    assert (call, options.effective_guidance(call)) == ({"prompt": ["a fox"], **expected}, effective)


def test_a_video_model_is_refused_at_once_by_generate_and_takes_frames_elsewhere(
    text_model, tmp_path, capsys, monkeypatch
):
    (pipe, _), text, frames = UNUSUAL["animatediff"](), load(text_model), set()
    pipe.register_modules(text_encoder=text.text_encoder, tokenizer=text.tokenizer)
    pipe.unet.register_forward_hook(lambda network, inputs, output: frames.add(inputs[0].shape[2]))
    monkeypatch.setattr(model_options, "load_pipeline", lambda *_: pipe)
    assert command("generate", "--prompt", "a fox", "--out", tmp_path) == 1
    assert ("still pictures" in capsys.readouterr().err, frames) == (True, set())
    job = [
        "--prompt",
        "a fox",
        "--num-frames",
        3,
        "--steps",
        2,
        "--num-images",
        1,
        "--reference-steps",
        4,
        "--baseline-steps",
        3,
    ]
    assert command("compare", *job, "--cache", tmp_path, "--out", tmp_path) == 0
    assert frames == {3}
