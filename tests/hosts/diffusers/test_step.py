"""`step`: its cursor, precision, cost and noise."""

import copy
import pickle

import diffusers
import pytest
import torch
from support import SD, STOCHASTIC, Operations, denoise, gaussian_for, mixture, noise, rms, seeded

import expsamplers as es


def ready(steps=10, **options):
    scheduler = es.ExpScheduler(**SD, **options)
    scheduler.set_timesteps(steps)
    return scheduler


def wobble(x, t):
    return torch.sin(x)


def test_the_result_reads_by_index_name_and_key():
    scheduler, x, output = ready(), noise(), noise(seed=1)
    result = scheduler.step(model_output=output, timestep=scheduler.timesteps[0], sample=x, return_dict=False)
    prev_sample, x0 = result
    assert prev_sample is result[0] is result.prev_sample is result["prev_sample"]
    assert x0 is result[1] is result[-1] is result.pred_original_sample
    torch.testing.assert_close(scheduler.add_noise(x0, output, scheduler.timesteps[0]), x)


@pytest.mark.parametrize("method", ["dpmpp_2m", "unipc_3", "dpm_3", "heun"])
@pytest.mark.parametrize("form", [lambda t: t, torch.clone, float, lambda t: t.expand(2)])
@pytest.mark.parametrize("start", [90, 91])
def test_a_run_finds_its_start_and_warms_up_from_there(method, form, start):
    scheduler = ready(100, method=method, grid="karras")
    if scheduler.timesteps[start] == scheduler.timesteps[start + 1]:  # Heun: the value alone cannot tell
        scheduler.set_begin_index(start)
    model, level = gaussian_for(scheduler), scheduler.plan.levels[start]
    x = denoise(scheduler, model, noise(), [form(t) for t in scheduler.timesteps[start:]])
    assert rms(x - model.solution(noise(), level, scheduler.schedule.clean)) < 0.003


def test_misuse_of_one_scheduler_names_the_remedy():
    x = noise()
    with pytest.raises(RuntimeError, match="set_timesteps"):
        es.ExpScheduler().step(x, 999, x)
    scheduler = ready()
    denoise(scheduler, wobble, x)
    with pytest.raises(RuntimeError, match="set_timesteps"):
        denoise(scheduler, wobble, x)

    scheduler.set_timesteps(10)
    first_request = scheduler.timesteps
    denoise(scheduler, wobble, x, first_request[:3])
    scheduler.set_timesteps(10)
    denoise(scheduler, wobble, x, scheduler.timesteps[:1])
    with pytest.raises(RuntimeError, match="fork"):
        denoise(scheduler, wobble, x, first_request[3:])
    with pytest.raises(ValueError, match="not one of"):
        ready(3).step(x, 123.0, x)


def test_forks_and_copies_share_no_state():
    scheduler = ready(method="dpmpp_2m_sde", seed=0)
    expected = denoise(ready(method="dpmpp_2m_sde", seed=0), wobble, noise())
    x = denoise(scheduler, wobble, noise(), scheduler.timesteps[:4])
    fork = scheduler.fork()
    fork.set_timesteps(10)
    assert torch.equal(denoise(fork, wobble, noise()), expected)
    for twin in (copy.deepcopy(scheduler), pickle.loads(pickle.dumps(scheduler)), scheduler):
        assert torch.equal(denoise(twin, wobble, x, twin.timesteps[4:]), expected)


def test_mismatched_shapes_are_refused():
    scheduler = ready()
    with pytest.raises(ValueError, match=r"sample is \(2, 4\), the model output \(1, 4\)"):
        scheduler.step(noise(1, 4), scheduler.timesteps[0], noise(2, 4))
    scheduler.step(noise(2, 4), scheduler.timesteps[0], noise(2, 4))
    with pytest.raises(ValueError, match=r"began with \(2, 4\)"):
        scheduler.step(noise(3, 4), scheduler.timesteps[1], noise(3, 4))
    with pytest.raises(ValueError, match="3 timesteps"):
        scheduler.add_noise(noise(2, 4), noise(2, 4), torch.tensor([1, 2, 3]))
    with pytest.raises(ValueError, match="shape"):
        scheduler.add_noise(noise(2, 4), noise(2, 5), 10)


@pytest.mark.parametrize("method", [None, "Euler", "dpmpp_2m", "ddim"])
def test_only_ddim_by_that_name_uses_eta(method):
    plain, noisy = (denoise(ready(method=method), wobble, noise(), eta=eta) for eta in (0.0, 1.0))
    assert torch.equal(plain, noisy) == (method != "ddim")


@pytest.mark.parametrize("size", [8, 40_000])
@pytest.mark.parametrize("method", ["deis_3", "unipc_3", "dpm_2"])
def test_the_caller_may_reuse_its_buffers(method, size):
    expected = denoise(ready(method=method), wobble, noise(1, size))
    scheduler, x, output = ready(method=method), noise(1, size), torch.empty(1, size)
    for t in scheduler.timesteps:
        result = scheduler.step(output.copy_(wobble(x, t)), t, x).prev_sample
        x.copy_(result)
        result.fill_(torch.nan)
    assert torch.equal(x, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("method", ["dpmpp_2m", "unipc_2"])
def test_half_precisions_error_does_not_grow_with_steps(method, dtype):
    scheduler, x = ready(1000, method=method, grid="logsnr"), noise(dtype=dtype)
    model = gaussian_for(scheduler)
    result = denoise(scheduler, model, x)
    assert result.dtype == dtype
    assert rms(result - denoise(ready(1000, method=method, grid="logsnr"), model, x.float())) < torch.finfo(dtype).eps


def test_half_precision_noise_at_the_top_level_is_not_lost():
    scheduler = es.ExpScheduler(beta_schedule="squaredcos_cap_v2")
    x, z = noise(dtype=torch.float16), noise(seed=1, dtype=torch.float16)
    torch.testing.assert_close(scheduler.add_noise(x, z, torch.tensor([999])), z, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("context", [lambda: torch.autocast("cpu", torch.bfloat16), torch.inference_mode])
def test_autocast_and_inference_mode_change_nothing(context):
    expected = denoise(ready(), wobble, noise())
    with context():
        assert torch.equal(denoise(ready(), wobble, noise()), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_channels_last_is_kept(dtype):
    x = noise(dtype=dtype)
    result = denoise(ready(), wobble, x.to(memory_format=torch.channels_last))
    assert result.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(result, denoise(ready(), wobble, x))


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 6), (torch.float32, 4)])
def test_a_dpmpp_2m_step_takes_few_operations(dtype, limit):
    scheduler, x = ready(method="dpmpp_2m"), noise(dtype=dtype)
    for t in scheduler.timesteps:
        with Operations() as operations:
            x = scheduler.step(x, t, x).prev_sample
        assert 0 < len(operations.names) <= limit


@pytest.mark.parametrize(("form", "reads"), [(lambda t: t, 0), (torch.clone, 1)])
@pytest.mark.parametrize("method", es.METHODS)
def test_a_run_reads_at_most_one_value(method, form, reads):
    scheduler = ready(method=method, thresholding=True, sample_max_value=2.0)
    timesteps = [form(t) for t in scheduler.timesteps[2:]]
    with Operations() as operations:
        denoise(scheduler, wobble, noise(), timesteps)
    assert operations.reads == reads


@pytest.mark.parametrize("method", es.METHODS)
def test_a_run_needs_no_values_at_all(method):
    """On the meta device, any read or any stray CPU operand is an error."""
    result = denoise(ready(method=method), wobble, torch.empty(2, 4, 8, 8, device="meta", dtype=torch.float16))
    assert (result.device.type, result.dtype) == ("meta", torch.float16)


@pytest.mark.parametrize(("method", "depth"), [("ddim", 1), ("dpm_2", 2), ("dpmpp_2m", 2), ("unipc_2", 3)])
def test_only_the_needed_history_is_held(method, depth):
    assert ready(50, method=method).plan.depth == depth


def test_a_finished_run_holds_no_latents():
    scheduler = ready()
    denoise(scheduler, wobble, noise(1, 100_000))
    assert len(pickle.dumps(scheduler)) < 100_000


@pytest.mark.parametrize("method", STOCHASTIC)
def test_an_image_does_not_depend_on_its_batch(method):
    x = noise(3, 3, 4, 4)
    model = mixture(ready().schedule)

    def sample(x, generator=None, seed=None):
        return denoise(ready(method=method, seed=seed), model, x, generator=generator)

    torch.testing.assert_close(sample(x, seeded(5, 6, 7))[1:2], sample(x[1:2], seeded(6)))
    torch.testing.assert_close(sample(x, seed=5)[1:2], sample(x[1:2], seed=6))
    torch.testing.assert_close(sample(x, seed=[9, 6, 1])[1:2], sample(x[1:2], seed=6))
    assert torch.equal(sample(x, seeded(1), seed=2), sample(x, seeded(1), seed=3))
    assert not torch.equal(sample(x, seeded(1)), sample(x, seeded(2)))
    with pytest.raises(ValueError, match="batch of 3"):
        sample(x, seeded(1, 2))


@pytest.mark.parametrize("method", [None, "heun", "dpmpp_2m_sde"])
def test_one_compiled_graph_serves_every_step_budget_and_copy(method):
    torch.compiler.reset()
    graphs = []

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    def advance(scheduler, x, t):
        return scheduler.step(wobble(scheduler.scale_model_input(x, t), t), t, x, return_dict=False)[0]

    scheduler = ready(method=method, seed=0)
    for steps, start in ((10, 0), (14, 0), (14, 6)):
        scheduler = scheduler.fork()
        scheduler.set_timesteps(steps)
        x = noise()
        for t in scheduler.timesteps[start:]:
            x = advance(scheduler, x, t)
        eager = ready(steps, method=method, seed=0)
        assert torch.equal(x, denoise(eager, wobble, noise(), eager.timesteps[start:]))
    assert len(graphs) == 1


def test_a_learned_time_table_gets_integers():
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    unet = diffusers.UNet2DModel(**blocks, norm_num_groups=4, time_embedding_type="learned", num_train_timesteps=1000)
    with torch.no_grad():
        result = denoise(ready(5, integer_timesteps=True), lambda x, t: unet(x, t).sample, noise(1, 3, 4, 4))
    assert result.isfinite().all()
