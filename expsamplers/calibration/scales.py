"""Sorting a calibration's calls by guidance scale."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from expsamplers.calibration.runner import Arguments, Runner
from expsamplers.core.plan import Plan
from expsamplers.runtime.trial import Trial
from expsamplers.solvers.request import Request

MAX_SCALES = 4


class Group(NamedTuple):
    """The calls that measure one scale."""

    scale: float | None
    calls: list[Arguments]


class _AskedError(Exception):
    """Ends a run before its first model call."""


def _scale_of(runner: Runner, arguments: Arguments) -> float | None:
    """Only the pipeline's own call can tell what its arguments come to."""

    def stop(request: Request) -> Plan:
        raise _AskedError(request.guidance)

    try:
        runner.run(arguments, 0, Trial(2, stop))
    except _AskedError as asked:
        return None if asked.args[0] in (None, math.inf) else max(1.0, asked.args[0])
    raise ValueError("the pipeline did not use its scheduler")


def group_by_scale(runner: Runner, calls: Sequence[Arguments]) -> list[Group]:
    """Every scale that is asked for, or a few that span them. Each gets every prompt that can be set to it."""

    def setting(arguments: Arguments) -> tuple[object, ...]:
        return frozenset(arguments), *(str(arguments.get(key)) for key in runner.scale_keywords)

    examples = {setting(arguments): arguments for arguments in calls}
    scales = {key: _scale_of(runner, arguments) for key, arguments in examples.items()}
    known = sorted({scale for scale in scales.values() if scale is not None})
    if not known:
        return [Group(None, list(calls))]
    if len(known) > MAX_SCALES:
        wanted = np.geomspace(known[0], known[-1], MAX_SCALES)
        known = sorted({min(known, key=lambda scale: abs(math.log(scale / target))) for target in wanted})
    groups = []
    for scale in known:
        example = next(examples[key] for key in scales if scales[key] == scale)
        moved = {key: example[key] for key in runner.scale_keywords if key in example}
        members = [
            arguments if scales[setting(arguments)] == scale else {**arguments, **moved}
            for arguments in calls
            if scales[setting(arguments)] == scale or arguments.keys() == example.keys()
        ]
        groups.append(Group(scale, members))
    return groups
