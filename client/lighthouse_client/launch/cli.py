"""The command's flags, and the checks that refuse a launch that cannot work."""

import argparse
import contextlib
import dataclasses
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from lighthouse_client import settings
from lighthouse_client.errors import ConfigurationError
from lighthouse_client.launch import placement
from lighthouse_client.launch.deployment import Deployment
from lighthouse_client.launch.nodes import Nodes, nodes_job
from lighthouse_client.launch.output import announce
from lighthouse_client.launch.processes import Guard, is_python
from lighthouse_client.launch.replicas import Limits, LocalReplica, Means
from lighthouse_client.launch.service import LocalService
from lighthouse_client.launch.spanning import SpanningReplica
from lighthouse_client.launch.supervisor import FINISHED, Supervisor
from lighthouse_client.launch.watch import StatusWatch

MAX_PROCESSES = 1024
MAX_NODES = 512  # Each launcher hears of all the others.
USAGE_ERROR = 2


def main(argv: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(argv)
    try:
        return _run(flags)
    except ConfigurationError as error:
        announce(str(error))
        return USAGE_ERROR


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lighthouse-run",
        usage="%(prog)s [OPTIONS] SCRIPT [ARGUMENTS]",
        description="Start replicas of a training script on this machine, and restart those that fail or hang.",
        epilog="Exit status: 0 finished, 75 preempted or drained (run it again to go on), 1 failed, 2 could not start.",
        allow_abbrev=False,
    )

    def number(flag: str, kind: Callable[[str], float], minimum: int, default: float | None, text: str) -> None:
        shown = "" if default is None else f" (default: {default})"
        metavar = "N" if kind is int else "SECONDS"
        parser.add_argument(flag, type=_at_least(kind, minimum), default=default, metavar=metavar, help=text + shown)

    number("--replicas", int, 1, 1, "replicas on this machine")
    number("--ranks", int, 1, None, "a replica's processes on this machine, with the variables that torchrun would set")
    number("--nodes", int, 1, None, "machines that the replica spans; run the same command on each, and on any spares")
    parser.add_argument("--url", help="the lighthouse (default: LIGHTHOUSE_URL, or else one is started here)")
    parser.add_argument("--job", help="the job's name (default: LIGHTHOUSE_JOB)")
    parser.add_argument(
        "--resume",
        metavar="same|edited|never|FOLDER",
        help="go on only with the same run (default), go on with the script's edits, start anew, or start from a save",
    )
    number("--max-restarts", int, 0, Limits.max_restarts, "restarts of one replica in a row before it is given up")
    number(
        "--backoff-s", float, 0, Limits.backoff_s, "the pause before the second restart in a row, which then doubles"
    )
    number("--hung-s", float, 0, Limits.hung_s, "how long an evicted replica has to come back by itself; inf: no limit")
    number("--grace-s", float, 0, Limits.grace_s, "how long replicas have to stop after a signal")
    number("--wait-s", float, 0, Limits.wait_s, "with --nodes, how long to wait for a missing machine; inf: no limit")
    parser.add_argument(
        "--auto", action="store_true", help="make a replica of a stock script for Hugging Face's or Lightning's Trainer"
    )
    parser.add_argument(
        "--per-replica-state", action="store_true", help="with --auto, let each replica keep what its passes build up"
    )
    parser.add_argument(
        "--no-snapshots",
        dest="snapshots",
        action="store_false",
        help="keep no copy of a lone replica's state",
    )
    parser.add_argument(
        "--no-standby", dest="standby", action="store_false", help="do the script's imports only when it is restarted"
    )
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module, as for python -m")
    kind.add_argument("--no-python", action="store_true", help="SCRIPT is a program of its own")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _at_least(kind: Callable[[str], float], minimum: int) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if (value := kind(text)) >= minimum:
                return value
        raise argparse.ArgumentTypeError(f"needs a {'whole ' * (kind is int)}number, {minimum} or more, not {text!r}")

    return parse


def _run(flags: argparse.Namespace) -> int:
    command, url = _command(flags), settings.setting(flags.url, "LIGHTHOUSE_URL")
    flags.ranks = flags.ranks or placement.ranks_from_scheduler(os.environ, flags.replicas)
    if flags.replicas * (flags.ranks or 1) > MAX_PROCESSES:
        raise ConfigurationError(f"--replicas times --ranks must be {MAX_PROCESSES} at most")
    if flags.nodes:
        _check_nodes(flags, url)
    if url is None and (task := placement.scheduler_task(os.environ)):
        raise ConfigurationError(
            f"{task} is one task of several, which would each start a lighthouse and train apart: set LIGHTHOUSE_URL"
        )
    # Only in a lighthouse of its own can a made-up name not meet another job's.
    job = settings.job_name(settings.setting(flags.job, "LIGHTHOUSE_JOB") or (None if url else "local"))
    limits = Limits(**{field.name: getattr(flags, field.name) for field in dataclasses.fields(Limits)})
    variables = {"LIGHTHOUSE_JOB": job, **_resume_variables(flags.resume, command)}
    deployment = Deployment.of_this_pod()
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lighthouse-run-")))
        guard = stack.enter_context(Guard(directory))
        service = None if url else stack.enter_context(contextlib.closing(LocalService(guard)))
        variables["LIGHTHOUSE_URL"] = url = service.url if service else str(url)
        if service:
            variables[settings.OWN_SERVICE_VARIABLE] = "1"
        watch = stack.enter_context(StatusWatch(url, job, min(max(limits.hung_s / 4, 0.1), 5)))
        environment, means = {**os.environ, **variables}, Means(command, limits, guard, directory)
        if flags.nodes:
            replicas = [_spanning_replica(flags, environment, means, stack)]
        else:
            places = placement.places(environment, flags.replicas, flags.ranks)
            replicas = [LocalReplica(place, means) for place in places]
        supervisor = Supervisor(replicas, guard, service, watch)
        status, summary = supervisor.run()
    for line in summary:  # Only now can no process write below it.
        announce(line)
    if deployment and status == FINISHED:
        deployment.wind_up(supervisor.was_told_to_stop)
    return status


def _check_nodes(flags: argparse.Namespace, url: str | None) -> None:
    if flags.nodes > MAX_NODES:
        raise ConfigurationError(f"--nodes must be {MAX_NODES} at most")
    if url is None:
        raise ConfigurationError("with --nodes, the machines meet at a lighthouse that all reach: set LIGHTHOUSE_URL")
    if flags.replicas > 1:
        raise ConfigurationError(
            "with --nodes, a machine is part of one replica, so leave out --replicas. "
            "For several, give each replica's machines a LIGHTHOUSE_REPLICA_ID of their own"
        )


def _spanning_replica(
    flags: argparse.Namespace, environment: dict[str, str], means: Means, stack: contextlib.ExitStack
) -> LocalReplica:
    name, ranks = placement.spanning_replica_id(environment), flags.ranks or 1
    (place,) = placement.places({**environment, "LIGHTHOUSE_REPLICA_ID": name}, 1, ranks)
    url, job = environment["LIGHTHOUSE_URL"], nodes_job(environment["LIGHTHOUSE_JOB"], name)
    nodes = Nodes(url, job, flags.nodes, ranks, environment[settings.LAUNCH_VARIABLE], means.limits.wait_s)
    stack.callback(nodes.leave)
    return SpanningReplica(place, means, nodes)


def _resume_variables(resume: str | None, command: list[str]) -> dict[str, str]:
    launch = placement.shared_launch_id(os.environ, command, interactive=os.isatty(0))
    variables = {settings.LAUNCH_VARIABLE: launch or secrets.token_hex(8)}
    if resume is None:
        return variables
    if resume not in settings.RESUME_MODES and "://" not in resume:
        if not os.path.isdir(folder := os.path.expanduser(resume)):
            modes = ", ".join(settings.RESUME_MODES)
            raise ConfigurationError(f"--resume takes {modes} or a save's folder, and there is no folder {resume!r}")
        resume = os.path.abspath(folder)
    if resume not in ("same", "edited") and not launch and (task := placement.scheduler_task(os.environ)):
        raise ConfigurationError(
            f"with --resume {resume}, the job would go back each time that {task} or another task starts: "
            f"set {settings.LAUNCH_VARIABLE} to one new name for all of them"
        )
    return {**variables, settings.RESUME_VARIABLE: resume}


def _command(flags: argparse.Namespace) -> list[str]:
    words: list[str] = flags.command[1:] if flags.command[:1] == ["--"] else flags.command
    if not words:
        raise ConfigurationError("name the script to run, as in: lighthouse-run --replicas 3 train.py")
    python = [sys.executable, *(["-m", "lighthouse_client.integrations.auto"] if flags.auto else [])]
    if flags.per_replica_state:
        if not flags.auto:
            raise ConfigurationError("--per-replica-state needs --auto. In a script, pass per_replica_state=True")
        python.append("--per-replica-state")
    if flags.module:
        return [*python, "-m", *words]
    if flags.no_python or is_python(words[0]):
        if flags.auto:
            raise ConfigurationError("--auto runs the script itself: name a Python file or -m MODULE, not a program")
        if not shutil.which(words[0]):
            raise ConfigurationError(f"there is no program {words[0]!r} that can be run")
        return words
    if not os.path.exists(words[0]):
        hint = "; for a program, add --no-python" if shutil.which(words[0]) else ""
        raise ConfigurationError(f"there is no file {words[0]!r}{hint}")
    return [*python, *words]
