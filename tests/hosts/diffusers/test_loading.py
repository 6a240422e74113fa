"""The checkpoints that people have, and the flags that differ from pipeline to pipeline."""

import copy

import diffusers
import huggingface_hub.errors
import local_models
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import command
from tiny_pipelines import BUILDERS, UNUSUAL, run

from expsamplers.hosts.diffusers import loading, loras
from expsamplers.hosts.diffusers.declarations import declared_config
from expsamplers.tools import model_options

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
    loras.apply_loras(pipe, [(str(lora), 0.5), (str(lora), 1.0)])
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


V_YAML = "model:\n  params:\n    parameterization: v\n"


@pytest.mark.parametrize(
    ("metadata", "beside", "prediction", "expected"),
    [
        ({"modelspec.prediction_type": "v"}, {}, None, {"prediction_type": "v_prediction"}),
        ({"ss_v_parameterization": "True", "ss_zero_terminal_snr": "True"}, {}, None, {"rescale_betas_zero_snr": True}),
        (None, {"model.yaml": V_YAML.encode()}, None, {"prediction_type": "v_prediction"}),
        (None, {"Model.YML": V_YAML.replace("\n", "\r\n").encode("utf-16")}, None, {"prediction_type": "v_prediction"}),
        (None, {"model.yaml": b"model: {params: {linear_start: 1e-4}}"}, None, {"beta_start": 1e-4}),
        ({"modelspec.prediction_type": "v"}, {}, "epsilon", {"prediction_type": "epsilon"}),
        ({"modelspec.prediction_type": "epsilon"}, {"model.yaml": V_YAML.encode()}, None, "choose with --prediction"),
        ({"modelspec.prediction_type": "edm"}, {}, None, "say what that is"),
        (None, {"model.yaml": b"]"}, None, "model.yaml beside it is not"),
    ],
)
def test_what_a_file_declares_is_followed_or_refused(metadata, beside, prediction, expected, text_model, tmp_path):
    file = local_models.single_file(text_model, tmp_path / "model.safetensors", metadata=metadata)
    for name, content in beside.items():
        (tmp_path / name).write_bytes(content)
    arguments = str(file), None, str(text_model), CPU, None, prediction
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            loading.load_pipeline(*arguments)
    else:
        assert loading.load_pipeline(*arguments).scheduler.config.items() >= expected.items()


def test_a_file_with_only_the_network_takes_the_rest_from_its_config(text_model, tmp_path):
    file = local_models.single_file(text_model, tmp_path / "unet.safetensors", network_only=True)
    assert_same_weights(load(file, config=text_model), load(text_model))
    with pytest.raises(ValueError, match="cannot load its configs from"):
        load(file, config=tmp_path)


def test_a_file_in_a_repositorys_folder_is_downloaded_and_a_mistyped_path_is_not(text_model, tmp_path, monkeypatch):
    file, asked = local_models.single_file(text_model, tmp_path / "model.safetensors"), []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *names: asked.append(names) or file)
    assert_same_weights(load("owner/name/sub/model.safetensors", config=text_model), load(text_model))
    with pytest.raises(ValueError, match="no such file"):
        load("models/sd15/model.safetensors")
    assert asked == [("owner/name", "sub/model.safetensors")]


def test_a_downloaded_fp16_repository_loads_offline(text_model, tmp_path, monkeypatch):
    repository = tmp_path / "models--owner--name"
    load(text_model).save_pretrained(repository / "snapshots" / ("0" * 40), variant="fp16")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_same_weights(load("owner/name"), load(text_model))


def lora_of(path, layers, **more):
    factors = {
        "lora_A.weight": lambda size: torch.eye(2, size),
        "lora_B.weight": lambda size: torch.full((size, 2), 0.1),
    }
    save_file(
        {f"{layer}.{name}": make(size) for layer, size in layers.items() for name, make in factors.items()} | more, path
    )
    return str(path)


def test_a_flux_lora_keeps_its_text_encoder_and_norm_layers(text_model, tmp_path):
    layers = {
        "transformer.transformer_blocks.0.attn.to_v": 16,
        "text_encoder.encoder.layers.0.self_attn.v_proj": 16,
    }
    norms = {"transformer.transformer_blocks.0.attn.norm_q.weight": torch.full((8,), 3.0)}
    file, outputs = lora_of(tmp_path / "flux.safetensors", layers, **norms), []
    for apply in (
        lambda pipe: None,
        lambda pipe: pipe.load_lora_weights(file),
        lambda pipe: loras.apply_loras(pipe, [(file, 1.0)]),
    ):
        pipe, call = BUILDERS["flux"]()
        pipe.register_modules(text_encoder=load(text_model).text_encoder)
        apply(pipe)
        outputs.append((run(pipe, call), pipe.text_encoder(torch.tensor([[0, 5, 1]]))[0]))
    assert not any(map(torch.allclose, outputs[0], outputs[1], strict=True))
    torch.testing.assert_close(outputs[2], outputs[1], atol=1e-4, rtol=1e-4)


def test_a_lora_reaches_both_of_wans_experts(tmp_path):
    pipe, _ = BUILDERS["wan"]()
    pipe.register_modules(transformer_2=copy.deepcopy(pipe.transformer))
    expected = pipe.transformer.blocks[0].attn1.to_v.weight + 0.5 * 0.1 * torch.eye(2, 24).sum(0)
    loras.apply_loras(pipe, [(lora_of(tmp_path / "wan.safetensors", {"transformer.blocks.0.attn1.to_v": 24}), 0.5)])
    for expert in (pipe.transformer, pipe.transformer_2):
        torch.testing.assert_close(expert.blocks[0].attn1.to_v.weight, expected)


def test_a_lora_for_another_model_and_a_folder_of_several_are_errors(text_model, tmp_path):
    tensors = load_file(local_models.lora_file(tmp_path / "one.safetensors"))
    absent = lora_of(tmp_path / "two.safetensors", {"unet.mid_block.attentions.7.proj_in": 16}, **tensors)
    for source, cause in ((absent, "1 of its 2 layers"), (str(tmp_path), "holds 2 LoRA files")):
        with pytest.raises(ValueError, match=cause):
            loras.apply_loras(load(text_model), [(source, 1.0)])


def test_an_empty_number_in_a_yaml_file_is_named(tmp_path):
    (tmp_path / "model.yaml").write_text("model:\n  params:\n    timesteps:\n")
    with pytest.raises(ValueError, match=r"model\.yaml gives timesteps as None"):
        declared_config(tmp_path / "model.ckpt", [], None)
