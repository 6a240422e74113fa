"""What a CUDA graph owns. The CPU stands in for the device: a graph there would hold only the addresses."""

import gc
import weakref
from unittest import mock

import torch
from support import noise
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import expsamplers as es


class Graph(TorchDispatchMode):
    """Notes each tensor that is read during the capture, and was made before it."""

    def __init__(self):
        super().__init__()
        self.made, self.read = set(), []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        storages = [each.untyped_storage() for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        if "lift_fresh" not in function.__name__:
            self.read += [weakref.ref(each) for each in storages if each.data_ptr() not in self.made]
        result = function(*args, **(kwargs or {}))
        old = {each.data_ptr() for each in storages} if "lift_fresh" not in function.__name__ else set()
        self.made |= {each.untyped_storage().data_ptr() for each in tree_leaves(result) if torch.is_tensor(each)} - old
        return result


def test_a_capture_owns_all_that_it_reads_whatever_runs_later():
    def guided(scale):
        return es.Guidance(lambda x, t, c: x.sin(), torch.ones(2), torch.zeros(2), torch.tensor([scale, 3.0]))

    graph, options = Graph(), {"schedule": es.ContinuousVP(), "prediction": "v"}
    with (
        mock.patch.object(torch, "cuda", mock.MagicMock(graph=lambda *_, **__: graph)),
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch, "autocast", mock.MagicMock()),
        mock.patch.object(torch.random, "fork_rng", mock.MagicMock()),
    ):
        replay = es.capture(guided(2.0), noise(), steps=9, **options)
    for steps in range(10, 150):
        es.sample(guided(float(steps)), noise(2, 1), steps=steps, **options)
    gc.collect()
    assert len(graph.read) > 9
    assert all(each() is not None for each in graph.read)
    del replay
