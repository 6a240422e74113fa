import diffusers
import local_models
import pytest
import torch
from hypothesis import settings

from expsamplers.solvers import planner

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
diffusers.utils.logging.set_verbosity_error()
torch.set_num_threads(1)  # the tensors are tiny, and each core runs its own tests


def pytest_runtest_setup(item):
    torch.manual_seed(0)  # no test may depend on which ran before it
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    return local_models.text_pipeline(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def image_model(tmp_path_factory):
    return local_models.image_pipeline(tmp_path_factory.mktemp("image"))


@pytest.fixture
def always_keep(monkeypatch):
    """Two runs of a random network need not beat the default; these tests are about the plumbing."""
    monkeypatch.setattr("expsamplers.solvers.calibration.LEAST_GAIN", 0)
    yield
    planner._remembered_plan.cache_clear()
