"""The direction of imports, and what importing costs."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import expsamplers as es

PACKAGE = Path(es.__file__).parent
PLANNING = [
    "files",
    "schedules",
    "grids",
    "quadrature",
    "plan",
    "methods",
    "names",
    "defaults",
    "calibration_file",
    "recipe",
]
TENSORS = ["thresholding", "noise", "engine", "guidance", "toys", "sampling", "cuda_graph", "driving", "pictures"]
DIFFUSERS = ["scheduler", "calibration", "evaluation", "cli", "__main__", "__init__"]
LAYERS = PLANNING + TENSORS + DIFFUSERS


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


@pytest.mark.parametrize("path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: str(path.relative_to(PACKAGE)))
def test_a_module_imports_only_earlier_layers(path):
    layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    for library, *rest in imported_names(path):
        if library == "expsamplers":
            assert LAYERS.index(rest[0]) <= LAYERS.index(layer)
        assert library != "torch" or layer not in PLANNING
        assert library != "diffusers" or layer in DIFFUSERS


def test_import_and_help_load_nothing_heavy():
    program = """
import sys, expsamplers, expsamplers.cli
expsamplers.cli.cli(["generate", "--help"], standalone_mode=False)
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
