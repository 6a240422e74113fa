"""How rough the transformers' last features are along a run: a parabola's error of extrapolation, over a line's.

Published figures for FLUX and Wan are 1.5 to 1.7. White noise gives 1.83, and a smooth curve less than 1.
"""

import torch
from workloads.peers import trained_part
from workloads.settings import Setting
from workloads.user_runs import UserRun, results


def roughness(network: str, stride: int = 2) -> float:
    run, features = UserRun(Setting(network, "flux", 3.5, 8), "flow Euler", 50), []
    pipe = run.pipeline()
    with trained_part(pipe).norm_out.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].flatten(1))):
        results(pipe, run.calls(1, 8, for_test=False)[0], seed=5000)
    line, parabola = (torch.stack(features[::stride]).diff(order, dim=0).norm(dim=-1) for order in (2, 3))
    return float((parabola / line[1:]).log().mean().exp())


if __name__ == "__main__":
    for name in ("transformer", "rough"):
        print(f"{name}: {roughness(name):.2f}")
