"""The three commands, on local models."""

import functools
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import types

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from support import command, toy_calibration
from tiny_pipelines import BUILDERS

import expsamplers as es
from expsamplers.tools.editing import read_picture


def pictures(folder):
    return sorted(folder.glob("[0-9]*.png"))


def assert_same_pictures(folder, other):
    assert [path.name for path in pictures(folder)] == [path.name for path in pictures(other)] != []
    for pair in zip(pictures(folder), pictures(other), strict=True):
        first, second = (np.asarray(Image.open(path), dtype=int) for path in pair)
        assert np.abs(first - second).max() <= 1


def test_generate_writes_what_the_pipeline_makes_with_its_settings(text_model, tmp_path):
    prompt = "../a fox, ñandú 狐"
    options = ["--negative-prompt", "blur", "--guidance", 3, "--steps", 4, "--method", "dpm++ 2m karras", "--seed", 7]
    size = ["--width", 24]
    assert (
        command(
            "generate", "--model", text_model, "--prompt", prompt, *options, *size, "--num-images", 2, "--out", tmp_path
        )
        == 0
    )
    assert len(list(tmp_path.iterdir())) == 3
    assert len(list(tmp_path.glob("contact-sheet-*.png"))) == 1
    second = Image.open(pictures(tmp_path)[1])
    assert second.text.items() >= {"prompt": prompt, "seed": "8", "method": "dpmpp_2m", "grid": "karras"}.items()

    pipe = diffusers.DiffusionPipeline.from_pretrained(text_model)
    pipe.scheduler = es.ExpScheduler.from_config(pipe.scheduler.config, method="dpmpp_2m", grid="karras")
    call = {"negative_prompt": "blur", "guidance_scale": 3, "num_inference_steps": 4, "width": 24, "height": 16}
    assert np.array_equal(second, pipe(prompt, **call, generator=torch.Generator().manual_seed(8)).images[0])


def test_generate_never_overwrites_and_resumes_only_what_is_missing(image_model, tmp_path, capsys):
    arguments = ["generate", "--model", image_model, "--steps", 2, "--num-images", 3, "--out", tmp_path]
    assert command(*arguments) == 0
    first, second, _ = pictures(tmp_path)
    first.write_bytes(first.read_bytes() + b"retouched")
    second.unlink()
    assert command(*arguments) == 1
    assert "--resume" in capsys.readouterr().err
    assert command(*arguments, "--resume") == 0
    assert "Made 1 picture " in capsys.readouterr().out
    assert command(*arguments, "--seed", 50) == 0
    assert len(pictures(tmp_path)) == 6
    assert first.read_bytes().endswith(b"retouched")


def test_pictures_depend_neither_on_the_batch_size_nor_on_how_the_prompts_were_saved(text_model, tmp_path):
    (tmp_path / "clean.txt").write_bytes("a fox\nun café\n猫\n".encode())
    (tmp_path / "windows.txt").write_bytes("a fox \r\n\r\nun café\r\n \r\n猫".encode("utf-8-sig"))
    for name, batch in (("clean", 1), ("windows", 4)):
        options = [
            "--num-images",
            2,
            "--batch-size",
            batch,
            "--steps",
            3,
            "--method",
            "Euler a",
            "--out",
            tmp_path / name,
        ]
        assert command("generate", "--model", text_model, "--prompts", tmp_path / f"{name}.txt", *options) == 0
    assert len(pictures(tmp_path / "clean")) == 6
    assert_same_pictures(tmp_path / "clean", tmp_path / "windows")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--model {folder}/missing", "cannot load the model"),
        ("--model {folder}", "model_index.json"),
        ("--model {image} --method dpm++2n", "nearest"),
        ("--model {image} --steps 0", "--steps"),
        ("--model {image} --steps 200000", "100,000"),
        ("--model {image} --device tpu", "--device"),
        ("--model {image} --device cpu --offload", "--offload"),
        ("--model {image} --prompt fox", "takes no --prompt"),
        ("--model {image} --guidance 3", "takes no --guidance"),
        ("--model {image} --out {folder}/utf16.txt/out", "cannot write"),
        ("--model {image} --calibration {folder}/toy.json", "another noise schedule"),
        ("--model {text} --prompt fox --calibration {folder}/toy.json --method ddpm", "own method"),
        ("--model {text} --prompt fox --negative-prompt blur --guidance 1", "no effect"),
        ("--model {text} --prompt caf\udce9", "UTF-8"),
        ("--model {text} --prompt fox --strength 0.5", "need an --image"),
        ("--model {text} --prompt fox --image {folder}/blank.txt", "cannot identify image"),
        ("--model {text} --prompt fox --config {text}", "single file"),
        ("--model {text} --prompt fox --lora {folder}/missing.safetensors", "no such file"),
        ("--model {folder}/missing.safetensors", "no such file"),
        ("--model {image} --num-images 1000000000", "1000000"),
        ("--model {text}", "give --prompt"),
        ("--model {text} --prompt fox --width 21", "divisible by"),
        ("--model {text} --prompt fox --guidance nan", "finite"),
        ("--model {text} --prompts {folder}/utf16.txt", "UTF-8"),
        ("--model {text} --prompts {folder}/blank.txt", "no prompts"),
    ],
)
def test_a_mistake_gets_one_line_and_no_pictures(arguments, cause, image_model, text_model, tmp_path, capsys):
    (tmp_path / "utf16.txt").write_text("a fox", encoding="utf-16")
    (tmp_path / "blank.txt").write_text("\n \n")
    toy_calibration().save(tmp_path / "toy.json")
    words = [word.format(folder=tmp_path, image=image_model, text=text_model) for word in arguments.split()]
    assert command("generate", "--out", tmp_path / "out", *words) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not list(tmp_path.rglob("*.png"))


def test_compile_changes_no_picture(image_model, tmp_path, monkeypatch):
    graphs = []
    counting = functools.partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    monkeypatch.setattr(torch, "compile", counting)
    job = ["generate", "--model", image_model, "--steps", 4, "--out"]
    assert command(*job, tmp_path / "eager") == command(*job, tmp_path / "compiled", "--compile") == 0
    assert len(graphs) == 1
    assert_same_pictures(tmp_path / "eager", tmp_path / "compiled")


@pytest.mark.parametrize("on_cpu", [False, True])
def test_running_out_of_memory_names_the_options(on_cpu, image_model, tmp_path, capsys, monkeypatch):
    def exhausted(*_):
        if on_cpu:
            torch.empty(2**50)
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(diffusers.UNet2DModel, "forward", exhausted)
    assert command("generate", "--model", image_model, "--out", tmp_path) == 1
    assert "--batch-size" in capsys.readouterr().err


def test_a_killed_job_is_finished_by_two_processes(image_model, tmp_path):
    job = ["generate", "--model", image_model, "--steps", 10, "--method", "ddpm", "--num-images", 40, "--device", "cpu"]
    assert command(*job, "--out", tmp_path / "whole") == 0
    module = [str(word) for word in ["-m", "expsamplers", *job, "--batch-size", 1, "--out", tmp_path / "shared"]]
    with subprocess.Popen([sys.executable, *module], stderr=subprocess.DEVNULL) as victim:
        while victim.poll() is None and len(pictures(tmp_path / "shared")) < 3:
            time.sleep(0.01)
        victim.send_signal(signal.SIGKILL)
    survivors = {path: path.stat().st_mtime_ns for path in pictures(tmp_path / "shared")}
    assert 3 <= len(survivors) < 40

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = f"--main_process_ip 127.0.0.1 --main_process_port {port}"
    launcher = f"-m accelerate.commands.launch --multi_gpu --num_processes 2 {address}"
    done = subprocess.run(
        [sys.executable, *launcher.split(), *module, "--resume"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    made = [int(count) for count in re.findall(r"Made (\d+)", done.stdout)]
    assert len(made) == 2
    assert min(made) > 0
    assert sum(made) == 40 - len(survivors)
    assert {path: path.stat().st_mtime_ns for path in survivors} == survivors
    assert len(list((tmp_path / "shared").iterdir())) == 41
    assert_same_pictures(tmp_path / "whole", tmp_path / "shared")


@pytest.mark.usefixtures("always_keep")
def test_calibrate_then_generate_and_compare(text_model, tmp_path, capsys):
    model, file = ["--model", text_model], tmp_path / "fits" / "tiny.json"
    assert command("calibrate", *model, "--steps", "2", "--num-images", 2, "--out", file) == 0
    calibration = es.Calibration.load(file)
    assert calibration.guidance == (4.5, 7.5, 9.75)
    assert command("calibrate", *model, "--out", file) == 1
    assert es.Calibration.load(file) == calibration

    # A calibration that was saved with the model counts as one that is named.
    pipe = diffusers.DiffusionPipeline.from_pretrained(text_model)
    es.attach(pipe, calibration=file)
    pipe.save_pretrained(tmp_path / "saved")
    for index, source in enumerate([[*model, "--calibration", file], ["--model", tmp_path / "saved"]]):
        assert command("generate", *source, "--prompt", "a fox", "--out", tmp_path / str(index)) == 0
        assert (
            Image.open(pictures(tmp_path / str(index))[0]).text.items()
            >= {"steps": "2", "method": "calibrated"}.items()
        )

    capsys.readouterr()
    options = ["--steps", 2, "--num-images", 1, "--reference-steps", 30, "--baseline-steps", 6, "--method", "euler"]
    assert command("compare", *source, *options, "--cache", tmp_path / "cache", "--out", tmp_path / "report") == 0
    printed = capsys.readouterr().out
    assert printed.index("This takes") < printed.index("your PNDMScheduler") < printed.index("calibrated")
    results = json.loads(next((tmp_path / "report").glob("*.json")).read_text())
    assert [row["sampler"] for row in results["ours"]] == ["default", "calibrated", "euler"]
    assert (results["baseline"]["calls"], len({row["sampler"] for row in results["stock"]})) == (7, 5)
    assert len(list((tmp_path / "report").glob("*.png"))) == 2


def test_match_steps_ends_with_a_sentence_and_a_line_of_code_that_generate_follows(tmp_path, capsys, monkeypatch):
    pipe, _ = BUILDERS["ddpm"]()
    model = es.toys.Gaussian(es.DiscreteVP.named())
    pipe.save_pretrained(tmp_path / "model")
    monkeypatch.setattr(diffusers.UNet2DModel, "forward", lambda _, x, t: types.SimpleNamespace(sample=model(x, t)))
    job, file = ["--model", tmp_path / "model"], tmp_path / "c.json"
    assert command("calibrate", *job, "--match-steps", 20, "--out", file) == 0
    *_, sentence, distance, kept, code, forecast_code = capsys.readouterr().out.splitlines()
    steps = es.Calibration.load(file).match.steps
    assert re.match(rf"{steps} calls? match(es)? your DDPMScheduler \(without its noise, unclipped\) at 20", sentence)
    assert "from your own" in distance
    assert kept.startswith("A forecast with speedup=")
    exec(f"{forecast_code}.remove()", {"es": es, "pipe": pipe})
    exec(code, {"es": es, "pipe": pipe})
    assert pipe.scheduler.config.calibration["match"]["steps"] == steps < 20
    assert command("generate", *job, "--calibration", file, "--out", tmp_path) == 0
    assert Image.open(pictures(tmp_path)[0]).text["steps"] == str(steps)


def test_a_file_that_appears_during_calibrate_survives(image_model, tmp_path, monkeypatch):
    out = tmp_path / "c.json"
    monkeypatch.setattr(
        "expsamplers.tools.api.calibrate", lambda *_, **__: out.write_text("mine") and toy_calibration()
    )
    assert command("calibrate", "--model", image_model, "--out", out) == 0
    assert (out.read_text(), es.Calibration.load(tmp_path / "c-2.json")) == ("mine", toy_calibration())


def test_resume_knows_a_model_by_its_content(image_model, tmp_path, capsys):
    pipe, job = (
        diffusers.DiffusionPipeline.from_pretrained(image_model),
        ["generate", "--steps", 2, "--resume", "--out", tmp_path / "out"],
    )
    made = []
    for name, factor in (("m", 1), ("m/", 1), ("moved", 1), ("m", 1.01)):
        pipe.unet.conv_out.weight.data[1, 2] *= factor
        pipe.save_pretrained(tmp_path / name)
        assert command(*job, "--model", f"{tmp_path}/{name}") == 0
        made.append(capsys.readouterr().out.split()[1])
    assert made == ["1", "0", "0", "1"]


@pytest.mark.parametrize(
    ("part", "cause"), [("vae", "VAE's output"), ("unet", "model's output"), ("checker", "safety checker")]
)
def test_a_black_picture_is_not_saved(part, cause, text_model, tmp_path, capsys, monkeypatch):
    pipe = diffusers.DiffusionPipeline.from_pretrained(text_model)
    if part == "checker":
        monkeypatch.setattr(type(pipe), "run_safety_checker", lambda _, image, *rest: (image, [True, False]))
    else:
        (pipe.vae.decoder if part == "vae" else pipe.unet).conv_out.bias.data[0] = torch.inf
    pipe.save_pretrained(tmp_path / "model")
    job = ["--prompt", "a fox", "--steps", 2, "--num-images", 2, "--batch-size", 2, "--out", tmp_path]
    assert command("generate", "--model", tmp_path / "model", *job) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert [path.name[:5] for path in pictures(tmp_path)] == ["00001"] * (part == "checker")


@pytest.mark.parametrize("masked", [False, True])
def test_generate_edits_a_picture_as_the_pipeline_does(masked, text_model, tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 32, 3), dtype=np.uint8))
    mask = Image.new("L", image.size)
    mask.paste(255, (16, 0, 32, 16))
    image.save(tmp_path / "in.png"), mask.save(tmp_path / "mask.png")
    flags = ["--image", tmp_path / "in.png", "--strength", 0.5, *["--mask", tmp_path / "mask.png"] * masked]
    assert command("generate", "--model", text_model, "--prompt", "a fox", "--steps", 6, *flags, "--out", tmp_path) == 0
    pipe = (diffusers.AutoPipelineForInpainting if masked else diffusers.AutoPipelineForImage2Image).from_pretrained(
        text_model
    )
    es.attach(pipe)
    call = {"mask_image": mask, "width": 32, "height": 16} if masked else {}
    expected = pipe(
        "a fox", image, strength=0.5, num_inference_steps=6, generator=torch.Generator().manual_seed(0), **call
    )
    assert np.array_equal(Image.open(pictures(tmp_path)[0]), expected.images[0])


def test_generate_with_a_speedup_keeps_the_models_own_scheduler(text_model, tmp_path, capsys):
    job = ["generate", "--model", text_model, "--prompt", "a fox", "--steps", 12]
    for speedup in (1, 3):
        assert command(*job, "--speedup", speedup, "--out", tmp_path / str(speedup)) == 0
    assert "4 model calls in 12 steps" in capsys.readouterr().err
    pipe = diffusers.DiffusionPipeline.from_pretrained(text_model)
    own = pipe("a fox", num_inference_steps=12, generator=[torch.Generator().manual_seed(0)]).images[0]
    assert Image.open(pictures(tmp_path / "1")[0]).tobytes() == own.tobytes()
    assert command(*job, "--speedup", 3, "--method", "euler", "--out", tmp_path) == 1


def test_distilled_is_followed_by_generate_and_refused_by_calibrate(text_model, tmp_path, capsys):
    model = ["--model", text_model, "--prompt", "a fox", "--distilled"]
    assert command("generate", *model, "--steps", 1, "--out", tmp_path) == 0
    assert Image.open(pictures(tmp_path)[0]).text["plan"].endswith("the model is distilled")
    assert command("calibrate", *model, "--out", tmp_path / "c.json") == 1
    assert "is distilled" in capsys.readouterr().err


@pytest.mark.usefixtures("always_keep")
def test_a_calibration_in_the_models_folder_is_used(image_model, tmp_path):
    model = shutil.copytree(image_model, tmp_path / "model")
    assert (
        command("calibrate", "--model", model, "--steps", 3, "--num-images", 2, "--out", model / "calibration.json")
        == 0
    )
    assert command("generate", "--model", model, "--out", tmp_path) == 0
    assert Image.open(pictures(tmp_path)[0]).text["plan"].startswith("the fitted plan")


def test_guidance_that_the_pipeline_would_ignore_is_an_error(text_model, tmp_path, capsys):
    assert command("generate", "--model", text_model, "--prompt", "a", "--guidance", 0.5, "--out", tmp_path) == 1
    assert "for none at all" in capsys.readouterr().err


def test_a_name_that_cannot_be_written_fails_before_the_model_loads(tmp_path, capsys):
    assert command("calibrate", "--model", tmp_path / "absent", "--out", tmp_path / ("c" * 300)) == 1
    assert ("cannot write" in capsys.readouterr().err, list(tmp_path.iterdir())) == (True, [])


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("I;16", "png"), ("I;16", "tiff"), ("I", "tiff"), ("F", "tiff"), ("LA", "png"), ("P", "png"), ("CMYK", "tiff")],
)
def test_a_grey_picture_reads_alike_in_every_mode(mode, suffix, tmp_path):
    grey = np.array([[0, 64], [128, 255]], dtype=np.uint8)
    deep = {"I;16": grey.astype(np.uint16) * 257, "I": grey.astype(np.int32) * 257, "F": grey.astype(np.float32) / 255}
    (Image.fromarray(deep[mode]) if mode in deep else Image.fromarray(grey).convert(mode)).save(
        tmp_path / f"grey.{suffix}"
    )
    assert (np.asarray(read_picture(tmp_path / f"grey.{suffix}")) == grey[..., None]).all()
