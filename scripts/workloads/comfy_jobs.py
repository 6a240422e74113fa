"""Sampling jobs inside ComfyUI itself, on tiny models, for the tests and for survey_samplers.py."""

import importlib
import importlib.machinery
import sys
import types
from unittest import mock

import torch

from workloads.networks import NETWORKS, SIZE, predict_v

SD_UNET = {
    "model_channels": 32, "channel_mult": [1], "num_res_blocks": [1], "transformer_depth": [1], "context_dim": 16,
    "transformer_depth_output": [1, 1], "transformer_depth_middle": 1, "in_channels": 4, "out_channels": 4,
    "image_size": 8, "use_spatial_transformer": True, "legacy": False, "adm_in_channels": None,
    "use_linear_in_transformer": False,
}  # fmt: skip
FLUX = {
    "image_model": "flux", "in_channels": 16, "out_channels": 16, "patch_size": 2, "vec_in_dim": 16, "depth": 1,
    "context_in_dim": 16, "hidden_size": 32, "mlp_ratio": 2.0, "num_heads": 2, "depth_single_blocks": 1,
    "axes_dim": [4, 6, 6], "theta": 10000, "qkv_bias": True, "txt_ids_dims": [],
}  # fmt: skip


def import_comfy(checkout, models_folder):
    """Sampling needs neither torchvision nor torchaudio, which ComfyUI imports."""
    import transformers  # noqa: F401  (before the stand-ins, which it would take for the real ones)

    sys.path.insert(0, str(checkout))
    for name in ("torchvision", "torchvision.transforms", "torchaudio", "torchaudio.transforms"):
        if name not in sys.modules and not importlib.machinery.PathFinder.find_spec(name.partition(".")[0]):
            sys.modules[name] = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))
    importlib.import_module("comfy.cli_args").args.cpu = True
    importlib.import_module("folder_paths").models_dir = str(models_folder)
    importlib.import_module("utils.install_util")  # before `nodes` puts another module of that name first
    nodes, core = map(importlib.import_module, ("comfy_extras.nodes_custom_sampler", "nodes"))
    sys.modules["comfy.utils"].set_progress_bar_enabled(False)
    return types.SimpleNamespace(nodes=nodes, core=core, **vars(sys.modules["comfy"]))


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Job:
    """A model with its conditioning, and ComfyUI's own SamplerCustom."""

    def __init__(self, comfy, kind):
        models, self.comfy = comfy.supported_models, comfy
        flux = (models.FluxSchnell if kind == "schnell" else models.Flux)(FLUX | {"guidance_embed": kind == "flux"})
        config = models.SD15(dict(SD_UNET)) if kind == "sd" else flux
        config.set_inference_dtype(torch.float32, None)
        model = config.get_model({})
        generator = torch.Generator().manual_seed(0)
        for weight in model.parameters():
            torch.nn.init.normal_(weight, 0.5 if weight.ndim == 1 else 0, 0.5 / weight[0].numel() ** 0.5, generator)
        if kind != "sd":  # a trained network is smooth in time, but random weights on the fast waves of t are not
            model.diffusion_model.time_in.in_layer.weight.data.unflatten(1, (2, 128))[..., :80] = 0
        self.model = comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))
        self.prompts = [[[noise(1, 5, 16, seed=seed), {"pooled_output": noise(1, 16, seed=seed)}]] for seed in (1, 2)]
        self.empty, self.cfg, self.sigmas = (
            torch.zeros(1, 4 if kind == "sd" else 16, 8, 8),
            5.0 if kind == "sd" else 1.0,
            [],
        )
        apply_model = model.apply_model
        model.apply_model = lambda x, t, **rest: self.sigmas.append(float(t[0])) or apply_model(x, t, **rest)

    def simple(self, steps):
        return self.comfy.samplers.calculate_sigmas(self.model.get_model_object("model_sampling"), "simple", steps)

    def __call__(self, sampler, sigmas, latent=None, add_noise=True, **mask):
        self.sigmas.clear()
        sampler = self.comfy.samplers.sampler_object(sampler) if isinstance(sampler, str) else sampler
        latent = {"samples": self.empty if latent is None else latent, **mask}
        return self.comfy.nodes.SamplerCustom().sample(
            self.model, add_noise, 7, self.cfg, *self.prompts, sampler, sigmas, latent
        )[0]["samples"]


class TrainedJob(Job):
    """The small `latents` network answers in the random one's place. A prompt is a class for each picture."""

    def __init__(self, comfy, kind, pictures=8, for_test=False):
        super().__init__(comfy, kind)
        network, model = NETWORKS["latents"], self.model.model
        painter, labels = network.load(), network.labels(for_test)[:pictures]

        def apply_model(x, sigma, c_crossattn, **_):
            self.sigmas.append(float(sigma[0]))
            alpha, sigma = torch.ones(()) if kind == "sd" else 1 - sigma[0], sigma[0]
            unit, angle = x / alpha.hypot(sigma), sigma.atan2(alpha)
            return angle.cos() * unit - angle.sin() * predict_v(painter, unit, angle, c_crossattn[:, 0, 0].long())

        model.apply_model, model.latent_format = apply_model, comfy.latent_formats.SD15(scale_factor=1.0)
        prompts = (torch.tensor(each).float().view(-1, 1, 1) for each in (labels, [network.classes] * pictures))
        self.prompts = [[[each, {"pooled_output": torch.zeros(1, 16)}]] for each in prompts]
        self.empty, self.cfg = torch.zeros(pictures, 4, SIZE, SIZE), 3.0
