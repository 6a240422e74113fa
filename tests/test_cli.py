"""The three commands, on local models."""

import functools
import json
import re
import signal
import socket
import subprocess
import sys
import time

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from support import command, toy_calibration

import expsamplers as es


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


def test_running_out_of_memory_names_the_options(image_model, tmp_path, capsys, monkeypatch):
    def exhausted(*_):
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


def test_calibrate_then_generate_and_compare(text_model, tmp_path, capsys):
    model, file = ["--model", text_model], tmp_path / "fits" / "tiny.json"
    assert command("calibrate", *model, "--steps", "2", "--num-images", 5, "--out", file) == 0
    calibration = es.Calibration.load(file)
    assert min(calibration.guidance) < 7.5 < max(calibration.guidance)
    assert command("calibrate", *model, "--out", file) == 1
    assert es.Calibration.load(file) == calibration

    assert command("generate", *model, "--prompt", "a fox", "--calibration", file, "--out", tmp_path) == 0
    assert Image.open(pictures(tmp_path)[0]).text["steps"] == "2"

    capsys.readouterr()
    options = ["--steps", 2, "--num-images", 1, "--reference-steps", 30, "--method", "euler", "--calibration", file]
    assert command("compare", *model, *options, "--cache", tmp_path / "cache", "--out", tmp_path / "report") == 0
    printed = capsys.readouterr().out
    assert printed.index("model calls at batch size") < printed.index("Calls saved")
    results = json.loads(next((tmp_path / "report").glob("*.json")).read_text())
    assert [row["sampler"] for row in results["ours"]] == ["default", "calibrated", "euler"]
    assert len({row["sampler"] for row in results["stock"]}) == 18
    assert len(list((tmp_path / "report").glob("*.png"))) == 2
