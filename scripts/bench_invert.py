"""Image → noise → image on the CIFAR-10 model, beside DDIMInverseScheduler and DDIMScheduler at the same calls."""

import diffusers
import torch
from measures import mean_error
from tabulate import tabulate
from workloads import settings as workloads

import expsamplers as es


def stock_round_trip(pipe: diffusers.DiffusionPipeline, images: torch.Tensor, steps: int, spacing: str) -> torch.Tensor:
    x = images
    for scheduler_class in (diffusers.DDIMInverseScheduler, diffusers.DDIMScheduler):
        scheduler = scheduler_class.from_config(pipe.scheduler.config, clip_sample=False, timestep_spacing=spacing)
        scheduler.set_timesteps(steps)
        for t in scheduler.timesteps:
            x = scheduler.step(pipe.unet(x, t).sample, t, x).prev_sample
    return x


@torch.no_grad()
def main() -> None:
    pipe = workloads.SETTINGS["cifar-epsilon-1"].pipeline()
    schedule = es.ExpScheduler.from_config(pipe.scheduler.config).schedule

    def model(x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        return pipe.unet(x, t).sample

    # A stochastic sampler's pictures, rounded to 8 bits, are not the end of any ODE path that we took.
    noise = torch.randn(8, 3, 32, 32, generator=torch.Generator().manual_seed(workloads.FIRST_TEST_SEED))
    images = es.sample(model, noise, schedule=schedule, steps=30, method="dpmpp_2m_sde", seed=0)
    images = ((images.clamp(-1, 1) + 1) * 127.5).round() / 127.5 - 1
    rows = []
    for steps in (10, 20, 50):
        found = es.invert(model, images, schedule=schedule, steps=steps)
        ours = mean_error(es.sample(model, found, schedule=schedule, steps=steps), images)
        stock = min(mean_error(stock_round_trip(pipe, images, steps, each), images) for each in ("leading", "trailing"))
        rows.append([steps, ours, stock, ours / stock])
    print(tabulate(rows, ["Calls each way", "Ours", "Stock DDIM, better spacing", "Ratio"], "github", ".4f"))


if __name__ == "__main__":
    main()
