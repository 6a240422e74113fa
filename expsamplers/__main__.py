"""`python -m expsamplers`, the form that `accelerate launch -m` takes."""

from expsamplers.cli import main

main()
