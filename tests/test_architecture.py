"""The direction of imports, and what importing costs."""

import ast
import importlib.metadata
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import expsamplers as es

PACKAGE = Path(es.__file__).parent
LAYERS = [
    "core",
    "solvers",
    "runtime",
    "toys",
    "forecasting",
    "calibration",
    "hosts",
    "comfyui",
    "tools",
    "__main__",
    "__init__",
]
FIRST_TO_IMPORT = {"torch": "runtime", "matplotlib": "tools", "click": "tools"}
OWNERS = {"diffusers": "hosts/diffusers", "peft": "hosts/diffusers", "comfy": "comfyui"}
MODULES = pytest.mark.parametrize(
    "path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: str(path.relative_to(PACKAGE))
)


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


@MODULES
def test_a_module_imports_only_earlier_layers(path):
    layer = LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    for library, *rest in imported_names(path):
        needed = (
            rest[0] if library == "expsamplers" and rest[0] != "__version__" else FIRST_TO_IMPORT.get(library, "core")
        )
        assert LAYERS.index(needed) <= layer
        assert path.is_relative_to(PACKAGE / OWNERS.get(library, ""))
        assert rest[:1] != ["hosts"] or path.parent.parent.name != "hosts" or rest[1] == path.parent.name


@MODULES
def test_a_module_leaves_the_private_names_of_the_others_alone(path):
    def private_attributes(path, is_own):
        nodes = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Attribute)]
        return {
            node.attr
            for node in nodes
            if re.match("_[^_]", node.attr) and (ast.unparse(node.value) == "self") == is_own
        }

    assert [name for name in imported_names(path) if name[0] == "expsamplers" and re.match("_[^_]", name[-1])] == []
    foreign = private_attributes(path, is_own=False) - private_attributes(path, is_own=True)
    assert foreign <= {
        "_replace",
        "_asdict",
        "_progress_bar_config",
        "_getframe",
        "_call_impl",
        "_version",
    }  # Python's, torch's and diffusers'


def test_there_are_few_folders_and_few_modules_outside_them():
    assert len(list(PACKAGE.glob("*/__init__.py"))) <= 8
    assert len([path for path in PACKAGE.glob("*.py") if not path.stem.startswith("__")]) <= 4


def test_what_a_host_uses_needs_none_of_the_libraries_that_it_may_pin():
    program = """
import sys
absent = "diffusers transformers PIL click matplotlib tabulate accelerate peft safetensors xxhash huggingface_hub yaml"
sys.modules.update(dict.fromkeys(absent.split()))
import torch, expsamplers as es, expsamplers.comfyui
schedule, x = es.EDM(), torch.zeros(1, 4)
model = es.toys.Gaussian(schedule, "x0")
es.calibrate(model, match_steps=3, images=2, schedule=schedule, like=x, prediction="x0")
es.sample(model, x, schedule=schedule, steps=3, prediction="x0")
es.k_forecast(es.k_sampler("euler"))(model, x, es.k_sigmas(12))
es.Forecaster(es.k_sigmas(12))(lambda x: x, x)
"""
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


def test_the_version_is_the_installed_one():
    assert es.__version__ == importlib.metadata.version("expsamplers")


def test_import_and_help_load_nothing_heavy():
    program = """
import sys, expsamplers, expsamplers.tools.cli
expsamplers.tools.cli.cli(["generate", "--help"], standalone_mode=False)
assert not {"torch", "diffusers", "transformers", "matplotlib", "numpy"} & sys.modules.keys()
"""
    assert (
        "--prompts"
        in subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    )


@pytest.mark.parametrize("name", sorted({*es.__all__} - {"SchedulerMixin", "METHODS", "GRIDS"}))
def test_a_public_name_has_a_docstring_of_its_own(name):
    assert getattr(es, name).__doc__.strip() not in ("", inspect.getdoc(object))
    assert not getattr(es, name).__doc__.startswith(f"{name}(")  # what a dataclass gets without one


def test_every_method_cites_its_paper():
    assert [name for name, method in es.METHODS.items() if "arXiv:" not in method.__doc__] == []
