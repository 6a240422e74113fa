"""The examples in the README and docs/, with a tiny pipeline standing in for any model from the Hub."""

import functools
import importlib.util
import re
import shlex
from pathlib import Path

import pytest
import torch
import write_reference
from diffusers import DiffusionPipeline
from PIL import Image
from support import toy_calibration

import expsamplers as es
from expsamplers.tools.cli import cli

ROOT = Path(__file__).parent.parent
# The tiny random model gains nothing from a calibration, which then says so.
pytestmark = pytest.mark.filterwarnings("ignore::expsamplers.UnusedCalibrationWarning")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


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
    for allowance in ("FIRST_COST", "FURTHER_COST"):
        monkeypatch.setattr(f"expsamplers.calibration.forecast_calibrator.{allowance}", 8)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    torch.manual_seed(0)


def run_examples(page):
    Path("examples.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    spec = importlib.util.spec_from_file_location("examples", "examples.py")
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


@pytest.mark.usefixtures("sandbox")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_examples_run(page):
    run_examples(page)


@pytest.mark.usefixtures("sandbox")
def test_the_commands_are_valid_and_those_that_generate_run():
    Path("prompts.txt").write_text("a fox\n")
    toy_calibration().save("my-model.json")
    for name in ("photo.png", "mask.png"):
        Image.new("RGB", (64, 64), "white").save(name)
    lines = "".join(block for page in PAGES for block in blocks(page, "sh"))
    commands = [
        shlex.split(line)
        for line in re.findall(r"expsamplers ((?:generate|calibrate|calibrate-forecast|compare) .*)", lines)
    ]
    assert {name for name, *_ in commands} == set(cli.commands)
    for index, (name, *arguments) in enumerate(commands):
        if name == "generate":
            cli([name, *arguments, "--out", f"out{index}"], standalone_mode=False)
            assert list(Path(f"out{index}").glob("00000-*.png"))
        else:  # test_cli.py runs these, on smaller budgets
            cli.commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_manual_is_short():
    prose = [page for page in PAGES if page.stem not in ("api", "changelog")]
    assert len(PAGES) <= 1 + 15
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in prose) <= 14_000


def test_the_api_reference_is_current_and_whole():
    assert write_reference.PAGE.read_text(encoding="utf-8") == write_reference.page()
    listed = {name.partition(".")[0] for names in write_reference.SECTIONS.values() for name in names}
    assert set(es.__all__) - listed == {"METHODS", "GRIDS", "SchedulerMixin"}
