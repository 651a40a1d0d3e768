"""The `lighthouse` command."""

import click

from lighthouse import __version__
from lighthouse.cli import reading, steering
from lighthouse.cli.serve import serve


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__)
def main() -> None:
    """A coordination service for fault-tolerant distributed training."""


for command in (serve, *reading.COMMANDS, *steering.COMMANDS):
    main.add_command(command)
