"""One call of a pipeline under a forecast: it connects the gates to a `RunForecaster`."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sized
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from expsamplers.forecasting.forecaster import EDITED, RunForecaster
from expsamplers.forecasting.plan import ForecastPlan
from expsamplers.forecasting.planner import Options
from expsamplers.forecasting.snapshot import Snapshot
from expsamplers.hosts.diffusers import outside
from expsamplers.hosts.diffusers.calls import read_call
from expsamplers.hosts.diffusers.gates import gated, networks_of, with_keeper
from expsamplers.hosts.diffusers.network_calls import NetworkCalls, named_arguments, time_in
from expsamplers.hosts.diffusers.reading import Reading, read_run, steps_in
from expsamplers.hosts.diffusers.timeline import nearest_position, position_in
from expsamplers.hosts.diffusers.traits import parameters_of, traits_of

_MOMENTUM = "its guidance has momentum, which needs the model's output at every step"
_PER_TOKEN = "each token has its own noise level"


class _Step(Enum):
    """What the networks do in the present step."""

    UNDECIDED = auto()
    RUN = auto()
    SKIPPED = auto()


class Session:
    """A step of the loop is some calls of the networks, and then a scheduler's `step` for each of its latents.

    Most pipelines have one latent. LTX-2 has one for its video and one for its sound, and a panorama one for each view.
    The first step shows how many there are.
    """

    def __init__(self, pipe: Any, options: Options) -> None:
        self._pipe, self._options, self._networks = pipe, options, networks_of(pipe)
        self._signatures: dict[type, inspect.Signature] = {}
        self._forecaster: RunForecaster | None = None
        self._earlier_calls = 0  # of the call's other runs
        self._start = 0  # the position of the run's first timestep
        self._pictures: int | None = None

    def run(self, plain_call: Callable[..., Any], call: inspect.BoundArguments) -> Any:
        pipe, arguments = self._pipe, {**call.arguments, **call.kwargs}
        self._call, self._traits = read_call(pipe, arguments), traits_of(pipe)
        self._has_momentum = outside.has_momentum(pipe, {**parameters_of(pipe), **arguments})
        self._settings = outside.Settings(pipe, self._networks, outside.watch_callbacks(call, self._note))
        # diffusers' own loops change their latents only to inpaint and to join views.
        self._may_edit = not (self._call.is_masked or inspect.unwrap(plain_call).__module__.startswith("diffusers."))
        self._frame = sys._getframe()
        self._end_run()
        schedulers = [each for name, each in vars(pipe).items() if name.endswith("scheduler") and hasattr(each, "step")]
        try:
            with gated(self._networks, schedulers):
                result = with_keeper(self, plain_call, *call.args, **call.kwargs)
        finally:
            del self._frame, self._calls  # which hold the session, and so its tensors, in a cycle
        self._pictures = _pictures_in(result)
        return result

    def outcome(self) -> tuple[ForecastPlan | None, int]:
        """The latest run's plan, and the model calls of all the runs."""
        if (forecaster := self._forecaster) is None:
            return None, 0
        if self._stepped:
            forecaster.end_call()
        return forecaster.outcome(self._pictures), self._earlier_calls + forecaster.model_calls

    def _end_run(self) -> None:
        """The next step begins a run."""
        if self._forecaster and self._stepped:
            self._forecaster.end_call()
        self._is_running, self._state, self._calls = False, _Step.RUN, NetworkCalls(self._frame)
        self._stepped: list[Any] = []  # the schedulers that have taken the present step
        self._has_new_outputs = False
        self._result: tuple[Tensor, Snapshot] | None = None

    def _note(self, cause: str, is_foreseen: bool = False) -> None:
        if self._forecaster and self._is_running:
            self._forecaster.note(cause, is_foreseen)

    def _next_step(self, forecaster: RunForecaster) -> None:
        forecaster.end_call()
        self._calls.end_step(self._state is _Step.RUN)
        self._stepped, self._state = [], _Step.UNDECIDED
        if forecaster.is_done:  # some loops rewind their scheduler
            self._end_run()

    def set_timesteps(self, scheduler: Any, run: Callable[..., Any], args: Any, keywords: Any) -> Any:
        self._end_run()
        return run(*args, **keywords)

    def network(self, network: Module, run: Callable[..., Any], args: Any, keywords: Any) -> Any:
        arguments, forecaster = named_arguments(network, args, keywords), self._forecaster
        self._has_new_outputs = True
        if not (forecaster and self._is_running and forecaster.call):
            # Until the first step ends, only the time tells a further view from the next step.
            time = time_in(arguments)
            if not self._stepped:
                self._first_time = time
            elif forecaster and (time is None or time != self._first_time):
                self._next_step(forecaster)
        elif len(self._stepped) == len(forecaster.tracks):
            self._next_step(forecaster)

        slot, conditioning = self._calls.enter(network, arguments)
        if forecaster and self._is_running and forecaster.call:
            self._look_for_changes(forecaster, slot, conditioning, arguments)
        if self._state is _Step.SKIPPED and self._calls.knows(slot):
            return self._calls.stand_in(slot)
        result = run(*args, **keywords)
        if forecaster and self._state is _Step.SKIPPED:
            forecaster.other_calls += 1
        elif self._options.speedup > 1:
            self._calls.keep(slot, conditioning, result)
        return result

    def _look_for_changes(
        self, forecaster: RunForecaster, slot: Any, conditioning: Any, arguments: Mapping[str, Any]
    ) -> None:
        """A step is decided at its first call. What shows only in a later one makes the next step run the networks."""
        if forecaster.may_skip:
            if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in arguments.values()):
                forecaster.note("the loop followed gradients through the network")
            if self._state is _Step.UNDECIDED and (cause := self._settings.change()):
                forecaster.note(cause)
            if cause := self._calls.change(slot, conditioning):
                forecaster.note(cause, is_foreseen=bool(self._call.windows))
        if self._state is _Step.UNDECIDED:
            self._state = _Step.RUN if forecaster.decide() else _Step.SKIPPED

    def step(self, scheduler: Any, run: Callable[..., Any], args: Any, keywords: Any) -> Any:
        is_repeat = not self._has_new_outputs and any(scheduler is each for each in self._stepped)
        if is_repeat or not self._calls:  # Cosmos steps twice on one output
            return run(*args, **keywords)
        self._has_new_outputs = False
        if type(scheduler) not in self._signatures:
            self._signatures[type(scheduler)] = inspect.signature(run)
        signature = self._signatures[type(scheduler)]
        given = dict(zip(signature.parameters, args, strict=False)) | keywords
        output_name = next(iter(signature.parameters))
        if not {output_name, "timestep", "sample"} <= given.keys():
            return run(*args, **keywords)
        forecaster = self._forecaster_at(scheduler, given)
        if len(self._stepped) == len(forecaster.tracks):
            forecaster.abandon("the pipeline stepped more latents than at first")
            return run(*args, **keywords)

        x = self._followed(forecaster, given["sample"], given["timestep"])
        track, output = forecaster.tracks[len(self._stepped)], given[output_name] if self._state is _Step.RUN else None
        output = track.advance(forecaster.call, x, output)
        self._stepped.append(scheduler)
        result = run(output, *args[1:], **keywords) if args else run(**keywords | {output_name: output})
        if self._may_edit and len(forecaster.tracks) == 1:
            self._result = result[0], Snapshot({"latents": result[0]})
        return result

    def _followed(self, forecaster: RunForecaster, x: Tensor, timestep: Any) -> Tensor:
        """Note what only the scheduler's arguments show, and return the state to which the output belongs."""
        is_real = self._state is _Step.RUN
        if len(self._stepped) + 1 == len(forecaster.tracks) and self._calls.lacks_a_call:
            forecaster.note("the networks were called in another way", is_foreseen=bool(self._call.windows))
        position = position_in(self._timesteps, timestep)
        if position is not None and self._times[position] != self._times[self._start + forecaster.call]:
            forecaster.note("the loop left its timesteps")
        if self._result and x.shape == self._result[0].shape:
            made, snapshot = self._result
            if (x.dtype == made.dtype or not x.equal(made.to(x.dtype))) and snapshot.change({"latents": x}):
                forecaster.note(EDITED)
                # A forecast of x0 would undo the edit. The output for the unedited state keeps it.
                x = x if is_real else made
        if is_real and not self._stepped:
            forecaster.take_events()
        return x

    def _forecaster_at(self, scheduler: Any, given: Mapping[str, Any]) -> RunForecaster:
        """In a run's first step, each latent gets a track."""
        forecaster = self._forecaster if self._is_running else None
        if forecaster and forecaster.call:
            return forecaster
        start = self._start_of(scheduler, given["timestep"])
        if forecaster and self._stepped[-1] is scheduler and start != self._start:
            # The network was told a rounded time, so its call was taken for a further view's.
            self._next_step(forecaster)
            self._state = _Step.RUN
            forecaster.note("two timesteps were rounded to one", is_foreseen=True)
            return forecaster
        run, threshold = self._read(scheduler, start, given)
        if forecaster is None:
            self._earlier_calls += self._forecaster.model_calls if self._forecaster else 0
            forecaster = self._forecaster = RunForecaster(run, self._options, outside.agreement(self._networks))
            self._is_running, self._start = True, start
            self._timesteps, self._times = scheduler.timesteps, scheduler.timesteps.tolist()
            self._settings.change()
        forecaster.add_track(run, threshold)
        return forecaster

    def _start_of(self, scheduler: Any, timestep: Any) -> int:
        if not self._stepped and (begin_index := getattr(scheduler, "begin_index", None)) is not None:
            return int(begin_index)
        position = position_in(scheduler.timesteps, timestep)
        if position is None and self._stepped and _value(timestep) == self._times[self._start]:
            return self._start
        return nearest_position(scheduler.timesteps.tolist(), _value(timestep)) if position is None else position

    def _read(self, scheduler: Any, start: int, given: Mapping[str, Any]) -> Reading:
        call, x, times = self._call, given["sample"], scheduler.timesteps.tolist()
        length = scheduler.config.get("num_train_timesteps", 1000)
        end = max(start + 1, sum(t >= call.cutoff(length) for t in times)) if call.denoising_end else len(times)
        options = {name: value for name, value in given.items() if name not in ("timestep", "timestep_back")}
        run, threshold = read_run(scheduler, x, start, end, options)
        switch = sum(t >= call.handover.share * length for t in times[start:end]) if call.handover else 0
        is_per_token = given.get("per_token_timesteps") is not None
        obstacle = _MOMENTUM if self._has_momentum else _PER_TOKEN if is_per_token else None
        run = replace(
            run,
            whole_steps=steps_in(scheduler, len(times)) if call.is_split else None,
            guidance=call.guidance,
            embedded_guidance=call.embedded_guidance,
            size=x[0].numel(),
            is_distilled=self._traits.is_distilled or None,
            is_masked=call.is_masked,
            breaks=(switch,) if 0 < switch < run.calls else (),
            obstacle=run.obstacle or obstacle,
        )
        return Reading(run, threshold)


def _pictures_in(result: Any) -> int | None:
    """A pipeline returns its pictures first, in a tuple or a record, or else alone."""
    if isinstance(result, tuple | dict) and result:
        result = result[0] if isinstance(result, tuple) else next(iter(result.values()))
    return len(result) if isinstance(result, Sized) else None


def _value(timestep: Any) -> float:
    return float(torch.as_tensor(timestep).flatten()[0])
