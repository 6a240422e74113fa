"""Read how each pipeline in the installed diffusers uses its scheduler, and sort the pipelines by that.

A pipeline is tested, or uses nothing that a tested one does not, or is refused. Exits with 1 if any is none of these:
somebody must then read it, and test it or refuse it. It also exits with 1 if the table of families is wrong about one.
"""

import ast
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import diffusers
from survey_families import differences

from expsamplers.hosts.diffusers.families import Family, family_named

ROOT = Path(diffusers.__file__).parent
TINY_PIPELINES = Path(__file__).parent.parent / "tests"

# Uses that no tested pipeline has, and why each holds.
READ = {
    "set_timesteps(mu=)": "the tested flows send it through retrieve_timesteps",
    "step(timestep=)": "by name; tested on the scheduler",
    "step(sample=)": "by name; tested on the scheduler",
    "config.use_dynamic_shifting": "inherited",
    "config.stochastic_sampling": "inherited, and followed",
    **dict.fromkeys(["config.base_shift", "config.max_shift"], "inherited; the tested flows read it with get()"),
    **dict.fromkeys(["config.base_image_seq_len", "config.max_image_seq_len"], "the same"),
}

# What these hold differs from class to class, so another pipeline's test proves nothing. Each reader was looked into.
INTERNALS = {"sigmas", "alphas_cumprod", "__dict__"}
READERS = {
    "LTX2.*|LTX25.*": "converts between the flow and x0 with sigmas[i], which is σ here too",
    "CogView4Control.*|GlmImage.*": "only passes sigmas[i] to its callback",
}


def refusal(name: str) -> str | None:
    return (family_named(name) or Family()).refusal


def _is_scheduler(node: ast.AST) -> bool:
    """The pipeline's own scheduler or a copy of it, and not one for priors, inversion or noise augmentation."""
    is_named_so = getattr(node, "attr", getattr(node, "id", "")).endswith("scheduler")
    return is_named_so and bool(re.fullmatch(r"((self|components)\.)?((audio|sample)_)?scheduler", ast.unparse(node)))


def uses(tree: ast.AST) -> Iterator[str]:
    """Each attribute that is read or written, each keyword that is passed, and any test of the class."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and _is_scheduler(node.value):
            yield node.attr + "=" * isinstance(node.ctx, ast.Store)
        elif (
            isinstance(node, ast.Attribute)
            and getattr(node.value, "attr", "") == "config"
            and _is_scheduler(node.value.value)
        ):
            yield from [f"config.{node.attr}"] * (node.attr != "get")
        elif (
            isinstance(node, ast.Subscript)
            and isinstance(node.ctx, ast.Store)
            and "scheduler." in ast.unparse(node.value)
        ):
            yield "writes to a table"
        elif (
            isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance" and _is_scheduler(node.args[0])
        ):
            yield "isinstance"
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and _is_scheduler(node.func.value):
            yield from (f"{node.func.attr}({keyword.arg}=)" for keyword in node.keywords if keyword.arg)
            yield from ["step with a fourth argument"] * (node.func.attr == "step" and len(node.args) > 3)


def pipelines() -> dict[str, set[str]]:
    """Each pipeline class that uses a scheduler. A modular one is charged with all the blocks in its folder."""
    found = {}
    groups = [[path] for path in ROOT.glob("pipelines/*/**/*.py")]
    groups += [list(folder.glob("*.py")) for folder in ROOT.glob("modular_pipelines/*/")]
    for paths in groups:
        trees = [
            ast.parse(source)
            for path in paths
            if "scheduler" in (source := path.read_text(encoding="utf-8")) or len(paths) > 1
        ]
        used = {use for tree in trees for use in uses(tree)}
        for node in (node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)):
            if used and re.search(r"Pipeline(?!Output|Blocks)", node.name) and hasattr(diffusers, node.name):
                found[node.name] = used
    return found


@functools.cache
def stepping_classes() -> list[ast.ClassDef]:
    """The source of each pipeline that steps a scheduler."""
    sources = (path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("pipelines/*/**/*.py")))
    nodes = (node for source in sources if "scheduler.step" in source for node in ast.parse(source).body)
    return [node for node in nodes if isinstance(node, ast.ClassDef) and "Pipeline" in node.name]


def table_errors() -> list[str]:
    """What the table of families has wrong."""
    return [f"{each.name} {difference}" for each in stepping_classes() for difference in differences(each)]


def sort(found: dict[str, set[str]], tested: Iterable[str]) -> dict[str, list[str]]:
    tested = [name for name in tested if name in found and not refusal(name)]
    known = set(READ).union(*(found[name] for name in tested)) - INTERNALS
    groups = defaultdict(list)
    for name, used in sorted(found.items()):
        if reason := refusal(name):
            groups[f"refused: {reason}"].append(name)
        elif name in tested:
            groups["tested"].append(name)
        elif used - (INTERNALS if re.fullmatch("|".join(READERS), name) else set()) <= known:
            groups["same usage"].append(name)
        else:
            groups["unknown"].append(f"{name} ({', '.join(sorted(used - known))})")
    return groups


def main() -> None:
    sys.path.insert(0, str(TINY_PIPELINES))
    from tiny_pipelines import tested_classes

    groups = sort(pipelines(), tested_classes())
    print(f"diffusers {diffusers.__version__}")
    for group, names in sorted(groups.items()):
        print(f"\n{group}, {len(names)}: {', '.join(names)}")
    errors = table_errors()
    print("", *errors or ["The table of families agrees with the source."], sep="\n")
    sys.exit("unknown" in groups or bool(errors))


if __name__ == "__main__":
    main()
