"""`forecast`, and the handle that it returns."""

import functools
import inspect
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from expsamplers.forecasting.plan import ForecastPlan
from expsamplers.forecasting.planner import check_speedup
from expsamplers.hosts.diffusers.attaching import scheduler_for
from expsamplers.hosts.diffusers.calls import read_call
from expsamplers.hosts.diffusers.gates import gated, networks_of
from expsamplers.hosts.diffusers.reading import class_name
from expsamplers.hosts.diffusers.session import Session
from expsamplers.hosts.diffusers.traits import part, traits_of
from expsamplers.solvers.calibration import Calibration, CalibrationSource, as_calibration, warn_if_unused

_handles: weakref.WeakKeyDictionary[Any, Forecast] = weakref.WeakKeyDictionary()
_busy: set[int] = set()  # the schedulers that are in a call
_lock = threading.Lock()


def forecast(pipe: Any, speedup: float = 3, calibration: CalibrationSource = None) -> Forecast:
    """Make a diffusers pipeline give nearly the pictures that it gives now, in fewer model calls.

    Its scheduler, steps and seeds stay. At most steps no network runs, and the scheduler gets a forecast of the
    guided output. A forecast that the pipeline has already is replaced.

    Args:
        pipe: The pipeline, with a diffusers scheduler.
        speedup: A run of N steps makes at most ⌈N / speedup⌉ model calls. With 1, nothing changes at all.
        calibration: A `Calibration` of this model, or its path. It often brings the pictures nearer.
    """
    speedup, calibration = check_speedup(speedup), as_calibration(calibration)
    if not hasattr(part(pipe, "scheduler"), "config") or not networks_of(pipe):
        raise TypeError(f"this needs a diffusers pipeline with a scheduler and a network, not a {type(pipe).__name__}")
    traits_of(pipe).check_forecastable()
    class_name(pipe.scheduler)
    if calibration:
        scheduler_for(pipe, calibration=calibration)  # refuses a calibration of another model
    if earlier := _handles.get(pipe):
        earlier.remove()
    return Forecast(pipe, speedup, calibration)


class Forecast:
    """What `forecast` returns. As a context manager, it removes itself at the end.

    Attributes:
        model_calls: The steps at which the networks ran, in the pipeline's latest call.
        plan: That call's plan, whose `calls` lists those steps.
    """

    def __init__(self, pipe: Any, speedup: float, calibration: Calibration | None) -> None:
        self.speedup, self.calibration, self.model_calls = speedup, calibration, 0
        self.plan: ForecastPlan | None = None
        self._warnings: set[str] = set()
        self._pipe = weakref.ref(pipe)
        self._class: Any = pipe.__class__
        _handles[pipe], pipe.__class__ = self, _forecasting(self._class)

    @property
    def reason(self) -> str:
        """What the latest call did, and why."""
        return self.plan.reason if self.plan else "the pipeline has not taken a step yet"

    def take_note(self, session: Session) -> None:
        """The pipeline calls this when a call of it ends."""
        self.model_calls, self.plan = session.model_calls, session.plan
        warn_if_unused(session.plan.unused_calibration if session.plan else None, self._warnings)

    def remove(self) -> None:
        """Leave the pipeline as it was."""
        if (pipe := self._pipe()) is not None and _handles.get(pipe) is self:
            del _handles[pipe]
            pipe.__class__ = self._class

    def __enter__(self) -> Forecast:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


@contextmanager
def suspended(pipe: Any) -> Iterator[None]:
    """While this lasts, the pipeline runs without the forecast that it may have, and may be given another."""
    handle, kind = _handles.get(pipe), type(pipe)
    if handle:
        handle.remove()
    try:
        yield
    finally:
        if handle:
            _handles[pipe], pipe.__class__ = handle, kind


@functools.cache
def _forecasting(pipeline_class: type) -> type:
    """A subclass of the same name. Python looks for `__call__` on the class, so an instance cannot have its own.

    Nothing is hooked between calls, so the user may compile, offload or swap any part at any time.
    """
    plain_call, signature = pipeline_class.__call__, inspect.signature(pipeline_class.__call__)

    @functools.wraps(plain_call)
    def call(pipe: Any, /, *args: Any, **keywords: Any) -> Any:
        if (handle := _handles.get(pipe)) is None:  # a copy
            return plain_call(pipe, *args, **keywords)
        arguments = dict(zip(list(signature.parameters)[1:], args, strict=False)) | keywords
        session = Session(
            pipe.scheduler, traits_of(pipe), read_call(pipe, arguments), handle.speedup, handle.calibration
        )
        with _alone_with(pipe.scheduler), session.following(), gated(networks_of(pipe), session.keep):
            try:
                return plain_call(pipe, *args, **keywords)
            finally:
                handle.take_note(session)

    names = {"__module__": pipeline_class.__module__, "__qualname__": pipeline_class.__qualname__}
    return type(pipeline_class.__name__, (pipeline_class,), names | {"__call__": call})


@contextmanager
def _alone_with(scheduler: Any) -> Iterator[None]:
    with _lock:
        if id(scheduler) in _busy:
            raise RuntimeError(
                "this scheduler is in another call. Give each concurrent request a pipeline with a scheduler of its own"
            )
        _busy.add(id(scheduler))
    try:
        yield
    finally:
        _busy.discard(id(scheduler))
