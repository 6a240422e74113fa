"""The `expsamplers` command. Commands import torch only when they run, so that help is instant."""

import sys

import click

from expsamplers.tools.calibrate import calibrate
from expsamplers.tools.calibrate_forecast import calibrate_forecast
from expsamplers.tools.compare import compare
from expsamplers.tools.generate import generate


@click.group(
    commands=[generate, calibrate_forecast, calibrate, compare],
    context_settings={"show_default": True, "max_content_width": 120},
)
@click.version_option(package_name="expsamplers")
def cli() -> None:
    """Exponential-integrator samplers for pretrained diffusion and flow models."""


def main() -> None:
    """Run the command line. What the user can put right is reported in one line."""
    try:
        sys.exit(cli(prog_name="expsamplers", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit("Interrupted.")
    except (click.ClickException, ValueError, OSError, ImportError) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        click.echo(f"Error: {' '.join(message.split())}", err=True)
        sys.exit(getattr(error, "exit_code", 1))
