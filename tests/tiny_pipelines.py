"""Tiny, randomly initialised diffusers pipelines for scheduler tests. Nothing is downloaded.

Every builder returns ``(pipeline, call_kwargs)``, to be called as ``pipeline(**call_kwargs)`` or with ``run``::

    pipe, kwargs = BUILDERS["sdxl"]()
    pipe.scheduler = SomeScheduler.from_config(pipe.scheduler.config)
    latents = run(pipe, kwargs, num_inference_steps=8)

Text encoders and tokenizers are ``None``; random prompt embeddings stand in for them. Each stock scheduler is
set up like that of the family's best-known checkpoint (values from memory), so ``from_config`` meets realistic
foreign keys. The weights are random: use these to test plumbing and parity, never sample quality.
"""

import functools
import warnings
from types import SimpleNamespace

import diffusers as df
import torch

WIDTH = 16  # size of every stand-in text embedding
STEPS = 6
BUILDERS = {}

SD_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def run(pipe, kwargs, seed=0, **overrides):
    """Call the pipeline with a fresh generator and return its first output as a tensor."""
    generator = torch.Generator().manual_seed(seed)
    result = pipe(**{**kwargs, "generator": generator, **overrides})
    return result if torch.is_tensor(result) else torch.as_tensor(result[0])


def _builder(make):
    """Register a builder; make it repeatable and quiet, and leave the global RNG as it was."""

    @functools.wraps(make)
    def build():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            pipe, kwargs = make()
        for part in pipe.components.values():
            if isinstance(part, torch.nn.Module):
                part.eval()  # DiT drops class labels at random in train mode
        pipe.set_progress_bar_config(disable=True)
        if "output" not in kwargs:  # modular pipelines choose their result with `output` instead
            kwargs.setdefault("output_type", "latent")
        return pipe, {"num_inference_steps": STEPS, **kwargs}

    BUILDERS[make.__name__] = build
    return build


def _absent(*names):
    return dict.fromkeys(names)


def _text(negative=True, pooled=False, mask=None):
    out = {}
    for prefix in ("", "negative_") if negative else ("",):
        out[f"{prefix}prompt_embeds"] = torch.randn(1, 5, WIDTH)
        if pooled:
            out[f"{prefix}pooled_prompt_embeds"] = torch.randn(1, WIDTH)
        if mask:
            out[prefix + mask] = torch.ones(1, 5, dtype=torch.long)
    return out


def _picture():
    return torch.rand(1, 3, 16, 16)


def _right_half_mask():
    mask = torch.zeros(1, 1, 16, 16)
    mask[..., 8:] = 1
    return mask


def _vae(**extra):
    """16x16 pixels <-> 4x8x8 latents."""
    return df.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        latent_channels=4,
        norm_num_groups=4,
        sample_size=16,
        **extra,
    )


def _text_unet(**extra):
    return df.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=WIDTH,
        attention_head_dim=2,
        norm_num_groups=4,
        **extra,
    )


# Stable Diffusion 1.5


def _sd_parts():
    return {
        "unet": _text_unet(),
        "vae": _vae(),
        "scheduler": df.PNDMScheduler(**SD_BETAS, skip_prk_steps=True),
        "requires_safety_checker": False,
        **_absent("text_encoder", "tokenizer", "safety_checker", "feature_extractor"),
    }


@_builder
def sd():
    return df.StableDiffusionPipeline(**_sd_parts()), _text()


@_builder
def sd_img2img():
    return df.StableDiffusionImg2ImgPipeline(**_sd_parts()), {**_text(), "image": _picture(), "strength": 0.7}


@_builder
def sd_inpaint():
    """Four-channel UNet, so the pipeline re-noises the kept region with add_noise after every step."""
    call = {**_text(), "image": _picture(), "mask_image": _right_half_mask(), "strength": 0.7}
    return df.StableDiffusionInpaintPipeline(**_sd_parts()), call


@_builder
def sd_controlnet():
    parts = _sd_parts()
    control = df.ControlNetModel.from_unet(parts["unet"], conditioning_embedding_out_channels=(4, 8))
    return df.StableDiffusionControlNetPipeline(controlnet=control, **parts), {**_text(), "image": _picture()}


# SDXL


def _sdxl_parts():
    unet = _text_unet(
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + WIDTH,  # six size/crop numbers plus the pooled text
    )
    return {
        "unet": unet,
        "vae": _vae(),
        "scheduler": df.EulerDiscreteScheduler(**SD_BETAS, timestep_spacing="leading"),
        "add_watermarker": False,
        **_absent("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"),
    }


@_builder
def sdxl():
    return df.StableDiffusionXLPipeline(**_sdxl_parts()), _text(pooled=True)


@_builder
def sdxl_img2img():
    """Same weights and prompt as sdxl(), so it can act as its refiner: image=latents, denoising_start=..."""
    pipe = df.StableDiffusionXLImg2ImgPipeline(**_sdxl_parts())
    return pipe, {**_text(pooled=True), "image": _picture(), "strength": 0.7}


@_builder
def sdxl_inpaint():
    pipe = df.StableDiffusionXLInpaintPipeline(**_sdxl_parts())
    return pipe, {**_text(pooled=True), "image": _picture(), "mask_image": _right_half_mask(), "strength": 0.7}


@_builder
def sdxl_modular():
    """Only the denoising blocks. Swap with pipe.update_components(scheduler=...)."""
    from diffusers.modular_pipelines import SequentialPipelineBlocks

    steps = df.StableDiffusionXLAutoBlocks().sub_blocks
    pipe = SequentialPipelineBlocks.from_blocks_dict({"denoise": steps["denoise"]}).init_pipeline()
    parts = _sdxl_parts()
    pipe.update_components(unet=parts["unet"], vae=parts["vae"], scheduler=parts["scheduler"])
    return pipe, {**_text(pooled=True), "height": 64, "width": 64, "output": "latents"}


# Other models trained on a beta schedule


def _plain_unet():
    return df.UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        norm_num_groups=4,
    )


@_builder
def ddpm():
    return df.DDPMPipeline(unet=_plain_unet(), scheduler=df.DDPMScheduler()), {"output_type": "np"}


@_builder
def ddim():
    return df.DDIMPipeline(unet=_plain_unet(), scheduler=df.DDIMScheduler()), {"output_type": "np"}


@_builder
def dit():
    model = df.DiTTransformer2DModel(
        sample_size=8, num_layers=1, num_attention_heads=2, attention_head_dim=8, in_channels=4, out_channels=8
    )
    pipe = df.DiTPipeline(transformer=model, vae=_vae(), scheduler=df.DDIMScheduler(clip_sample=False))
    return pipe, {"class_labels": [3], "output_type": "np"}


@_builder
def pixart():
    model = df.PixArtTransformer2DModel(
        sample_size=8,
        num_layers=1,
        num_attention_heads=2,
        attention_head_dim=8,
        cross_attention_dim=16,
        caption_channels=WIDTH,
    )
    pipe = df.PixArtAlphaPipeline(
        transformer=model, vae=_vae(), scheduler=df.DPMSolverMultistepScheduler(), tokenizer=None, text_encoder=None
    )
    return pipe, {**_text(mask="prompt_attention_mask"), "negative_prompt": None, "use_resolution_binning": False}


@_builder
def deepfloyd_if():
    """The UNet emits noise and variance (6 channels), and step() is handed both."""
    scheduler = df.DDPMScheduler(
        beta_schedule="squaredcos_cap_v2",
        variance_type="learned_range",
        thresholding=True,
        dynamic_thresholding_ratio=0.95,
        sample_max_value=1.5,
    )
    pipe = df.IFPipeline(
        unet=_text_unet(in_channels=3, out_channels=6),
        scheduler=scheduler,
        requires_safety_checker=False,
        **_absent("tokenizer", "text_encoder", "safety_checker", "feature_extractor", "watermarker"),
    )
    return pipe, {**_text(), "output_type": "pt"}


# Flow matching


def _sd3_parts():
    model = df.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        num_attention_heads=2,
        attention_head_dim=8,
        caption_projection_dim=16,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        pos_embed_max_size=8,
    )
    return {
        "transformer": model,
        "vae": _vae(shift_factor=0.0),
        "scheduler": df.FlowMatchEulerDiscreteScheduler(shift=3.0),
        **_absent("text_encoder", "text_encoder_2", "text_encoder_3", "tokenizer", "tokenizer_2", "tokenizer_3"),
    }


@_builder
def sd3():
    return df.StableDiffusion3Pipeline(**_sd3_parts()), _text(pooled=True)


@_builder
def sd3_img2img():
    pipe = df.StableDiffusion3Img2ImgPipeline(**_sd3_parts())
    return pipe, {**_text(pooled=True), "image": _picture(), "strength": 0.7}


def _flux_parts():
    model = df.FluxTransformer2DModel(
        in_channels=16,  # 4 latent channels packed 2x2
        num_layers=1,
        num_single_layers=1,
        num_attention_heads=2,
        attention_head_dim=8,
        axes_dims_rope=(2, 2, 4),
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
    )
    return {
        "transformer": model,
        "vae": _vae(shift_factor=0.0),
        "scheduler": df.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        **_absent("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"),
    }


@_builder
def flux():
    return df.FluxPipeline(**_flux_parts()), {**_text(negative=False, pooled=True), "height": 16, "width": 16}


@_builder
def flux_inpaint():
    pipe = df.FluxInpaintPipeline(**_flux_parts())
    call = {"image": _picture(), "mask_image": _right_half_mask(), "strength": 0.7, "height": 16, "width": 16}
    return pipe, {**_text(negative=False, pooled=True), **call}


def _wan_parts():
    model = df.WanTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_layers=1,
        num_attention_heads=2,
        attention_head_dim=12,
        text_dim=WIDTH,
        freq_dim=16,
        ffn_dim=16,
        rope_max_seq_len=16,
    )
    vae = df.AutoencoderKLWan(
        base_dim=4, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4
    )
    scheduler = df.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    return {"transformer": model, "vae": vae, "scheduler": scheduler, "tokenizer": None, "text_encoder": None}


@_builder
def wan():
    return df.WanPipeline(**_wan_parts()), {**_text(), "height": 32, "width": 32, "num_frames": 5}


@_builder
def wan_video2video():
    """Cuts the schedule for `strength` without ever calling set_begin_index."""
    call = {"video": torch.rand(1, 5, 3, 32, 32), "height": 32, "width": 32, "strength": 0.7}
    return df.WanVideoToVideoPipeline(**_wan_parts()), {**_text(), **call}


@_builder
def qwen_image():
    model = df.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=1,
        num_attention_heads=2,
        attention_head_dim=8,
        axes_dims_rope=(2, 2, 4),
        joint_attention_dim=WIDTH,
    )
    scheduler = df.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02
    )
    pipe = df.QwenImagePipeline(transformer=model, scheduler=scheduler, **_absent("vae", "text_encoder", "tokenizer"))
    return pipe, {**_text(mask="prompt_embeds_mask"), "height": 64, "width": 64}


@_builder
def z_image():
    model = df.ZImageTransformer2DModel(
        in_channels=4,
        dim=32,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=WIDTH,
        axes_dims=[8, 4, 4],
        axes_lens=[128, 16, 16],
    )
    for token in (model.x_pad_token, model.cap_pad_token):
        torch.nn.init.normal_(token)  # do not rely on how the constructor fills these
    scheduler = df.FlowMatchEulerDiscreteScheduler(shift=3.0)
    pipe = df.ZImagePipeline(transformer=model, scheduler=scheduler, **_absent("vae", "text_encoder", "tokenizer"))
    return pipe, {"prompt_embeds": [torch.randn(5, WIDTH)], "guidance_scale": 0.0, "height": 64, "width": 64}


# Pipelines with habits of their own, which the tests of every pipeline leave out

UNUSUAL = {}


def _unusual(make):
    UNUSUAL[make.__name__] = _builder(make)
    return BUILDERS.pop(make.__name__)


@_unusual
def panorama():
    """Three overlapping views, each with its own snapshot of the scheduler's __dict__."""
    parts = _sd_parts() | {"scheduler": df.DDIMScheduler(**SD_BETAS, clip_sample=False)}
    pipe = df.StableDiffusionPanoramaPipeline(**parts)
    pipe.get_views = functools.partial(pipe.get_views, window_size=8, stride=4)
    pipe.vae_scale_factor = 8  # which get_views assumes
    return pipe, {**_text(), "height": 64, "width": 128}


@_unusual
def self_attention_guidance():
    """Indexes alphas_cumprod with each timestep."""
    return df.StableDiffusionSAGPipeline(**_sd_parts()), _text()


@_unusual
def animatediff():
    sizes = {"block_out_channels": (8, 16), "motion_layers_per_block": 1, "motion_norm_num_groups": 4}
    parts = {name: part for name, part in _sd_parts().items() if "safety" not in name}
    pipe = df.AnimateDiffPipeline(motion_adapter=df.MotionAdapter(**sizes, motion_num_attention_heads=2), **parts)
    return pipe, {**_text(), "num_frames": 2, "height": 16, "width": 16}


@_unusual
def latent_upscale():
    parts = {name: _sd_parts()[name] for name in ("unet", "vae", "text_encoder", "tokenizer")}
    scheduler = df.EulerDiscreteScheduler(prediction_type="sample")
    call = {**_text(pooled=True), "image": torch.randn(1, 4, 4, 4)}
    return df.StableDiffusionLatentUpscalePipeline(scheduler=scheduler, **parts), call


@_unusual
def cogview4():
    """Sends both timesteps and sigmas."""
    sizes = {"text_embed_dim": WIDTH, "time_embed_dim": 8, "condition_dim": 4, "sample_size": 8}
    model = df.CogView4Transformer2DModel(
        in_channels=4, out_channels=4, num_layers=1, attention_head_dim=8, num_attention_heads=2, **sizes
    )
    scheduler = df.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, time_shift_type="linear", base_shift=1.25, max_shift=0.75
    )
    pipe = df.CogView4Pipeline(
        transformer=model, vae=_vae(), scheduler=scheduler, **_absent("tokenizer", "text_encoder")
    )
    return pipe, {**_text(), "height": 16, "width": 16}


@_unusual
def ltx_condition():
    """Steps each token from its own timestep."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "cross_attention_dim": 16, "caption_channels": WIDTH}
    model = df.LTXVideoTransformer3DModel(in_channels=4, out_channels=4, num_layers=1, **sizes)
    scheduler = df.FlowMatchEulerDiscreteScheduler()
    widths = (8,) * 4
    vae = df.AutoencoderKLLTXVideo(
        latent_channels=4,
        block_out_channels=widths,
        decoder_block_out_channels=widths,
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 5,
    )
    pipe = df.LTXConditionPipeline(
        transformer=model, scheduler=scheduler, **_absent("tokenizer", "text_encoder"), vae=vae
    )
    return pipe, {**_text(mask="prompt_attention_mask"), "height": 32, "width": 32, "num_frames": 1}


# Pipelines that `attach` refuses, and `forecast` serves

FORECAST_ONLY = {}


def _forecast_only(make):
    FORECAST_ONLY[make.__name__] = _builder(make)
    return BUILDERS.pop(make.__name__)


@_forecast_only
def cogvideox():
    sizes = {"sample_width": 4, "sample_height": 4, "sample_frames": 5, "max_text_seq_length": 5, "time_embed_dim": 4}
    model = df.CogVideoXTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=8,
        in_channels=4,
        out_channels=4,
        text_embed_dim=WIDTH,
        num_layers=1,
        **sizes,
    )
    scheduler = df.CogVideoXDDIMScheduler(
        prediction_type="v_prediction", rescale_betas_zero_snr=True, timestep_spacing="trailing", clip_sample=False
    )
    pipe = df.CogVideoXPipeline(transformer=model, scheduler=scheduler, **_absent("vae", "tokenizer", "text_encoder"))
    return pipe, {**_text(), "height": 32, "width": 32, "num_frames": 5}


@_forecast_only
def cogvideox_dpm():
    """Its `step` takes other arguments, in another order."""
    pipe, call = cogvideox()
    pipe.scheduler = df.CogVideoXDPMScheduler.from_config(pipe.scheduler.config)
    return pipe, call


@_forecast_only
def stable_video():
    unet = df.UNetSpatioTemporalConditionModel(
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlockSpatioTemporal",) * 2,
        up_block_types=("UpBlockSpatioTemporal",) * 2,
        cross_attention_dim=WIDTH,
        num_attention_heads=2,
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=12,
    )
    levels = {"sigma_min": 0.002, "sigma_max": 700.0, "use_karras_sigmas": True, "timestep_type": "continuous"}
    scheduler = df.EulerDiscreteScheduler(**SD_BETAS, **levels, prediction_type="v_prediction")
    pipe = df.StableVideoDiffusionPipeline(_vae(), None, unet, scheduler, None)
    pipe._encode_image = lambda *_: torch.ones(2, 1, WIDTH)
    return pipe, {"image": _picture(), "height": 16, "width": 16, "num_frames": 2}


@_forecast_only
def hidream():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "axes_dims_rope": (4, 2, 2), "max_resolution": (4, 4)}
    model = df.HiDreamImageTransformer2DModel(
        patch_size=2, in_channels=4, num_layers=1, num_single_layers=1, caption_channels=[WIDTH, WIDTH],
        text_emb_dim=WIDTH, llama_layers=(0, 1), **sizes,
    )  # fmt: skip
    encoders = [f"{part}{number}" for part in ("text_encoder", "tokenizer") for number in ("", "_2", "_3", "_4")]
    scheduler = df.FlowMatchEulerDiscreteScheduler(shift=3.0)
    pipe = df.HiDreamImagePipeline(transformer=model, scheduler=scheduler, **_absent("vae", *encoders))
    pipe.default_sample_size = 4
    call = {"prompt_embeds_t5": torch.randn(1, 5, WIDTH), "prompt_embeds_llama3": torch.randn(2, 1, 5, WIDTH)}
    call["pooled_prompt_embeds"] = torch.randn(1, WIDTH)
    return pipe, call | {f"negative_{name}": -value for name, value in call.items()}


class _Permissive(torch.nn.Module):
    """Cosmos will not run without a safety checker. The tests give it embeddings, and decode nothing."""

    device, dtype = torch.device("cpu"), torch.float32


def _cosmos_parts():
    model = df.CosmosTransformer3DModel(
        in_channels=4, out_channels=4, num_attention_heads=2, attention_head_dim=12, num_layers=1,
        text_embed_dim=WIDTH, adaln_lora_dim=4, max_size=(4, 16, 16), concat_padding_mask=False,
    )  # fmt: skip
    return {"transformer": model, "safety_checker": _Permissive(), **_absent("vae", "text_encoder", "tokenizer")}


@_forecast_only
def cosmos():
    """Steps twice on each output."""
    pipe = df.CosmosTextToWorldPipeline(
        scheduler=df.EDMEulerScheduler(final_sigmas_type="sigma_min"), **_cosmos_parts()
    )
    return pipe, {**_text(), "height": 32, "width": 32, "num_frames": 1}


@_forecast_only
def cosmos2():
    """Steps x0 + σ·ε with the flow's scheduler."""
    scheduler = df.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True)
    return df.Cosmos2TextToImagePipeline(scheduler=scheduler, **_cosmos_parts()), {**_text(), "height": 32, "width": 32}


def stable_audio():
    """Returns sound. Its usual scheduler needs torchsde, so this is the nearest that does not."""
    torch.manual_seed(0)
    sizes = {"in_channels": 3, "out_channels": 3, "num_attention_heads": 2, "num_key_value_attention_heads": 2}
    widths = {"cross_attention_dim": 4, "cross_attention_input_dim": 4, "global_states_input_dim": 8}
    model = df.StableAudioDiTModel(8, num_layers=1, attention_head_dim=4, time_proj_dim=8, **sizes, **widths)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of its weight_norm
        vae = df.AutoencoderOobleck(6, [1, 2], [2, 4], decoder_channels=3, decoder_input_channels=3, sampling_rate=4)
    projection = df.StableAudioProjectionModel(text_encoder_dim=4, conditioning_dim=4, min_value=0, max_value=32)
    scheduler = df.EDMDPMSolverMultistepScheduler(prediction_type="v_prediction", sigma_data=1.0)
    pipe = df.StableAudioPipeline(vae, None, projection, None, model.eval(), scheduler)
    pipe.set_progress_bar_config(disable=True)
    return pipe, {"prompt_embeds": torch.randn(1, 5, 4), "attention_mask": torch.ones(1, 5)}


class _Connectors(torch.nn.Module):
    """Gives LTX-2's video and its sound the same prompt."""

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self):
        super().__init__()
        self.register_buffer("place", torch.zeros(()))

    def forward(self, embeddings, mask, **_):
        return embeddings, embeddings, mask


class _Statistics(torch.nn.Module):
    """All that LTX-2 asks of its VAEs and its vocoder."""

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, config):
        super().__init__()
        self.config, self.latents_mean, self.latents_std = SimpleNamespace(**config), torch.zeros(4), torch.ones(4)

    def decode(self, latents, *_, **__):
        return (latents[:, :3],)

    def forward(self, spectrogram):
        return spectrogram


def ltx2():
    """Steps its video and its sound with two copies of the scheduler. It returns both."""
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "cross_attention_dim": 24}
    sizes |= {"in_channels": 4, "out_channels": 4}
    sizes |= {f"audio_{name}": size for name, size in sizes.items()}
    model = df.LTX2VideoTransformer3DModel(**sizes, num_layers=1, caption_channels=WIDTH).eval()
    for name, weight in model.named_parameters():  # a trained network is smooth in time
        if "timestep_embedder.linear_1.weight" in name:
            weight.data.unflatten(1, (2, 128))[..., :90] = 0
    scheduler = df.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.1)
    absent = _absent("vae", "audio_vae", "text_encoder", "tokenizer", "vocoder")
    pipe = df.LTX2Pipeline(scheduler=scheduler, transformer=model, connectors=_Connectors(), **absent)
    vars(pipe)["vae"] = _Statistics({"scaling_factor": 1.0, "timestep_conditioning": False})
    vars(pipe).update(audio_vae=_Statistics({"mel_bins": 8, "latent_channels": 2}), vocoder=_Statistics({}))
    pipe.set_progress_bar_config(disable=True)
    call = {"height": 64, "width": 64, "num_frames": 9, "spatio_temporal_guidance_blocks": [0], "output_type": "latent"}
    return pipe, {**_text(mask="prompt_attention_mask"), **call}


def tested_classes():
    names = {type(build()[0]).__name__ for build in (BUILDERS | UNUSUAL).values()}
    return names - {"ModularPipeline"} | {"StableDiffusionXLModularPipeline"}
