"""The engine against the definition of a row, and a run's state as a value."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from support import Operations, noise

import expsamplers as es
from expsamplers.core.levels import DATA
from expsamplers.runtime.engine import Engine, RunState

SCHEDULE = es.ContinuousVP()
CALLS = 35  # enough to fill a stacked history's block


def random_plan(depth):
    weights = noise(CALLS, 11, seed=depth).div(4).tolist()
    rows = (es.Row(DATA, each[0], tuple(each[1 : 1 + min(call + 1, depth)])) for call, each in enumerate(weights))
    return es.Plan((*SCHEDULE.levels(torch.linspace(1, 0.1, CALLS).tolist()), SCHEDULE.clean), tuple(rows))


def finish(engine, x, state=None, stop=CALLS):
    run = SimpleNamespace(state=state or RunState())
    while run.state.call < stop:
        x = engine.step(run, x, x.cos())[0]
    return x, run.state


@pytest.mark.parametrize("depth", [1, 2, 5, 10])
@pytest.mark.parametrize(
    "layout", [lambda x: x, lambda x: x.mT, lambda x: x.repeat(300, 1, 1, 1), lambda x: x.requires_grad_()]
)
def test_every_way_of_summing_gives_the_rows_definition(depth, layout):
    plan, x, history = random_plan(depth), layout(noise()), []
    result, _ = finish(Engine(plan, SCHEDULE, "x0"), x)
    for row in plan.rows:
        history.insert(0, x.cos())
        x = row.a * x + sum(b * m for b, m in zip(row.b, history, strict=False))
    torch.testing.assert_close(result, x)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 8), (torch.float32, 40_000), (torch.float16, 8)])
@pytest.mark.parametrize("depth", [2, 5, 7])
@pytest.mark.parametrize("keep", [lambda state: state, copy.deepcopy, lambda state: pickle.loads(pickle.dumps(state))])
def test_a_state_can_be_resumed_after_other_runs_went_on_from_it(keep, depth, dtype, size):
    engine = Engine(random_plan(depth), SCHEDULE, "v")
    expected, _ = finish(engine, noise(size, dtype=dtype))
    x, state = finish(engine, noise(size, dtype=dtype), stop=7)
    kept = keep(state)
    further = finish(engine, x, state, stop=9)
    finish(engine, x + 1, kept)
    assert torch.equal(finish(engine, *further)[0], expected)
    assert torch.equal(finish(engine, x, kept)[0], expected)


@pytest.mark.parametrize(("depth", "device"), [(4, "meta"), (10, "meta"), (10, "cpu")])
def test_a_long_history_takes_three_operations(depth, device):
    engine = Engine(random_plan(depth), SCHEDULE, "epsilon")
    x, state = finish(engine, noise().to(device), stop=10)
    with Operations() as operations:
        engine.step(SimpleNamespace(state=state), x, x)
    assert len(operations.names) == 3


def test_a_source_of_rows_gets_the_same_precision_and_clamp_as_a_plan():
    plan, seen = random_plan(3), []
    blank = es.Plan(plan.levels, tuple(es.Row(DATA, 0.0, (0.0,) * len(row.b)) for row in plan.rows))
    options = SCHEDULE, "v", es.StaticClamp(0.05)
    live = Engine(blank, *options, observer=lambda *shown: seen.append(shown), rows=lambda call, x, x0: plan.rows[call])
    result, _ = finish(live, noise(dtype=torch.bfloat16))
    assert torch.equal(result, finish(Engine(plan, *options), noise(dtype=torch.bfloat16))[0])
    assert [call for call, *_ in seen] == list(range(CALLS))
    assert seen[-1][3] is result
