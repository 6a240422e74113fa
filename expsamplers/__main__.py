"""`python -m expsamplers`, the form that `accelerate launch -m` takes."""

from expsamplers.tools.cli import main

main()
