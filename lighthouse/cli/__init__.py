"""The `lighthouse` command."""

import click

from lighthouse.cli.serve import serve


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """A coordination service for fault-tolerant distributed training."""


main.add_command(serve)
