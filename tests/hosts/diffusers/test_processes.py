"""Two processes share a network on gloo. They would hang unless both ran it at the same steps."""

from datetime import timedelta
from unittest import mock

import diffusers
import pytest
import torch
from tiny_pipelines import BUILDERS, run
from torch import distributed
from torch.distributed.fsdp import fully_shard

import expsamplers as es

pytestmark = pytest.mark.distributed


def pictures_and_calls(pipe, call, edits):
    def callback(pipe, index, timestep, tensors):
        return {"latents": tensors["latents"] + 0.5} if edits and index == 14 else tensors

    with es.forecast(pipe, 3) as handle:
        return run(pipe, call, num_inference_steps=20, callback_on_step_end=callback), handle.plan.calls


def worker(rank, parallelism, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), 2, rank)
    pipe, call = BUILDERS["flux"]()
    call["prompt_embeds"] = call["prompt_embeds"][:, :4]  # each process takes half of the tokens
    alone = [pictures_and_calls(pipe, call, edits) for edits in (False, True)]
    if parallelism == "fsdp":
        mesh = distributed.init_device_mesh("cpu", (2,))
        for part in (*pipe.transformer.transformer_blocks, pipe.transformer):
            fully_shard(part, mesh=mesh)
    else:
        # diffusers looks for an accelerator, which torch's CUDA build claims to have.
        with (
            mock.patch.object(torch._C, "_get_accelerator", return_value=torch.device("cpu")),
            mock.patch.multiple(
                torch.accelerator, device_count=lambda: 1, current_accelerator=lambda *_: torch.device("cpu")
            ),
        ):
            pipe.transformer.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2))
    for edits, (expected, calls) in zip((False, True), alone, strict=True):
        picture, shared_calls = pictures_and_calls(pipe, call, edits)
        torch.testing.assert_close(picture, expected, atol=1e-3, rtol=1e-3)
        assert shared_calls == calls
    # An event in one process alone moves the calls of both.
    assert pictures_and_calls(pipe, call, edits=rank == 0)[1] == alone[1][1] != alone[0][1]
    distributed.destroy_process_group()


@pytest.mark.parametrize("parallelism", ["fsdp", "context"])
def test_all_processes_make_the_same_decisions(parallelism, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, (parallelism, tmp_path), nprocs=2)
