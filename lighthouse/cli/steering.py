"""The commands that change a job."""

from typing import Any

import click

from lighthouse.cli.options import Seconds
from lighthouse.cli.remote import Remote, remote_command
from lighthouse.cli.text import printable


@remote_command
@click.argument("job")
def reset(remote: Remote, job: str) -> None:
    """Void all of a job's progress, so that replicas at step 0 may go on."""
    _report(remote.call("POST", job, "/reset"))


@remote_command
@click.argument("job")
@click.argument("replica")
def drain(remote: Remote, job: str, replica: str) -> None:
    """Have a replica finish its step and leave."""
    _report(remote.call("POST", job, "/drain", {"replica_id": replica}))


@remote_command
@click.argument("job")
@click.argument("replica")
def kill(remote: Remote, job: str, replica: str) -> None:
    """Have a replica's process exit at once."""
    _report(remote.call("POST", job, "/kill", {"replica_id": replica}))


@remote_command
@click.argument("job")
@click.argument("replica", required=False)
@click.option("--deadline-s", type=Seconds(), help="The time until the machines go. Missing it gives an event.")
def preempt(remote: Remote, job: str, replica: str | None, deadline_s: float | None) -> None:
    """Give notice that a replica, or the whole job, is about to lose its machines."""
    _report(remote.call("POST", job, "/preempt", {"replica_id": replica, "deadline_s": deadline_s}))


@remote_command
@click.argument("job")
def delete(remote: Remote, job: str) -> None:
    """Forget a job. Replicas that are still running bring it back."""
    _report(remote.call("DELETE", job))


def _report(answer: dict[str, Any]) -> None:
    click.echo(printable(str(answer.get("detail"))))


COMMANDS = (reset, drain, kill, preempt, delete)
