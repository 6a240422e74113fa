"""The examples in the README and docs/, with a tiny pipeline standing in for any model from the Hub."""

import functools
import re
import runpy
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import write_reference
from diffusers import DiffusionPipeline
from PIL import Image
from support import toy_calibration

import expsamplers as es
from expsamplers.cli import cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


class FlowSampling(SimpleNamespace):
    """Stands in for ComfyUI's `CONST`."""


@pytest.fixture
def sandbox(tmp_path, monkeypatch, text_model, image_model):
    monkeypatch.chdir(tmp_path)
    for loader in ("from_pretrained", "load_config"):
        real = getattr(DiffusionPipeline, loader).__func__

        def load(cls, name, real=real, **options):
            return real(cls, name if Path(name).exists() else image_model if "cifar" in name else text_model, **options)

        monkeypatch.setattr(DiffusionPipeline, loader, classmethod(load))
    for allowance in ("PROFILE_CALLS", "CALLS_PER_BUDGET"):  # fewer images, to keep the examples quick
        monkeypatch.setattr(f"expsamplers.calibration.calibrator.{allowance}", 200)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    parts = {"model_sampling": SimpleNamespace(CONST=FlowSampling), "samplers": SimpleNamespace(KSAMPLER=lambda f: f)}
    monkeypatch.setitem(sys.modules, "comfy", SimpleNamespace(**parts))
    for name, part in parts.items():
        monkeypatch.setitem(sys.modules, f"comfy.{name}", part)
    torch.manual_seed(0)


def run_examples(page):
    Path("examples.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    return runpy.run_path("examples.py", run_name="examples")


@pytest.mark.usefixtures("sandbox")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_examples_run(page):
    run_examples(page)


@pytest.mark.usefixtures("sandbox")
@pytest.mark.parametrize(
    ("kind", "schedule"), [(SimpleNamespace, es.EDM(0.03, 14.6)), (FlowSampling, es.FlowMatching())]
)
def test_the_comfyui_node_samples_when_called_as_there(kind, schedule):
    node = run_examples(ROOT / "docs" / "k-diffusion.md")["NODE_CLASS_MAPPINGS"]["ExpSampler"]
    sampling = kind(sigma_min=torch.tensor(schedule.t_min), sigma_max=torch.tensor(schedule.t_max))
    inputs = {name: rest[0]["default"] for name, (_, *rest) in node.INPUT_TYPES()["required"].items() if rest}
    sampler, sigmas = getattr(node(), node.FUNCTION)(SimpleNamespace(get_model_object=lambda name: sampling), **inputs)
    model, x = es.toys.Gaussian(schedule, "x0"), torch.randn(1, 500) * sigmas[0]
    result = sampler(model, x, sigmas, extra_args={}, callback=None, disable=True)
    assert (result - model.solution(x, schedule.level(float(sigmas[0])), schedule.clean)).abs().mean() < 0.05


@pytest.mark.usefixtures("sandbox")
def test_the_commands_are_valid_and_those_that_generate_run():
    Path("prompts.txt").write_text("a fox\n")
    toy_calibration().save("my-model.json")
    cli(["calibrate", "--profile-only", "--num-images", "2"], standalone_mode=False)  # for the README's `generate`
    for name in ("photo.png", "mask.png"):
        Image.new("RGB", (64, 64), "white").save(name)
    lines = "".join(block for page in PAGES for block in blocks(page, "sh"))
    commands = [shlex.split(line) for line in re.findall(r"expsamplers ((?:generate|calibrate|compare) .*)", lines)]
    assert {name for name, *_ in commands} == set(cli.commands)
    for index, (name, *arguments) in enumerate(commands):
        if name == "generate":
            cli([name, *arguments, "--out", f"out{index}"], standalone_mode=False)
            assert list(Path(f"out{index}").glob("00000-*.png"))
        else:  # test_cli.py runs these, on smaller budgets
            cli.commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_is_current_and_whole():
    assert write_reference.PAGE.read_text(encoding="utf-8") == write_reference.page()
    listed = {name.partition(".")[0] for names in write_reference.SECTIONS.values() for name in names}
    assert set(es.__all__) - listed == {"METHODS", "GRIDS", "SchedulerMixin"}
