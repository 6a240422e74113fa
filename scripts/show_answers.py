"""What `compare` and `match_steps` answer for the trained transformer, through the real FluxPipeline."""

from workloads.settings import Setting

import expsamplers as es

FLUX, STEPS = Setting("transformer", "flux", 3.5, 8), 28


def main() -> None:
    pipe = FLUX.pipeline()
    calibration = es.calibrate(pipe, calls=FLUX.calls(18, 1, for_test=False), match_steps=STEPS, progress=False)
    print(calibration.match, end="\n\n")
    calls = FLUX.calls(1, 8, for_test=True)
    print(es.compare(pipe, [10], calls, calibration=calibration, baseline_steps=STEPS, progress=False))


if __name__ == "__main__":
    main()
