"""Finding the pipeline call that is running.

diffusers tells a scheduler neither the guidance scale nor the strength, and many pipelines keep them nowhere but in
their arguments. So those are read from the call's stack frame. That is also right where pipelines share one
scheduler, as after `from_pipe`, and where one pipeline serves several threads.
"""

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from expsamplers.hosts.diffusers.calls import Call, read_call
from expsamplers.hosts.diffusers.traits import is_modular, part


def running_call(is_ours: Callable[[Any], bool]) -> tuple[Any, Call]:
    """The innermost running pipeline whose scheduler `is_ours`, and its call. Outside any, None and no facts."""
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name != "__call__":
            continue
        arguments = _declared_values(frame)
        pipe = arguments.get("self")
        if not is_ours(part(pipe, "scheduler")):
            continue
        if is_modular(pipe) and hasattr(arguments.get("state"), "values"):  # its state holds its inputs
            arguments = dict(arguments["state"].values)
        elif "sigmas" in arguments:
            arguments["sigmas"] = _as_passed(frame, pipe).get("sigmas", arguments["sigmas"])
        return pipe, read_call(pipe, arguments)
    return None, Call()


def _declared_values(frame: FrameType) -> dict[str, Any]:
    """The present value of each parameter that the frame's function declares."""
    declared, variables = inspect.getargs(frame.f_code), frame.f_locals
    return {name: variables.get(name) for name in (*declared.args, declared.varargs, declared.varkw) if name}


def _as_passed(frame: FrameType, pipe: Any) -> dict[str, Any]:
    """The arguments as the user wrote them, which a decorator such as `torch.no_grad` still holds; or none.

    A pipeline overwrites `sigmas` with its own, and only this tells the two apart.
    """
    if frame.f_back is None:
        return {}
    declared, wrapper = inspect.getargs(frame.f_back.f_code), _declared_values(frame.f_back)
    positional, keywords = wrapper.get(declared.varargs or ""), wrapper.get(declared.varkw or "")
    if not (positional and positional[0] is pipe and isinstance(keywords, dict)):
        return {}
    names = inspect.getargs(frame.f_code).args
    return dict.fromkeys(names) | dict(zip(names, positional, strict=False)) | keywords
