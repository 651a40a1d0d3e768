"""Each replica's id, GPUs and environment."""

import hashlib
import os
import re
import socket
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import psutil  # type: ignore[import-untyped]

from lighthouse_client import settings
from lighthouse_client.errors import ConfigurationError
from lighthouse_client.launch.output import announce

# Left over from an outer launcher, these would make a framework look for ranks that do not exist.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Place:
    number: int
    replica_id: str
    ranks: int | None
    """None for a plain process, which gets none of torchrun's variables."""
    environment: dict[str, str]

    def rank_environments(
        self, node_rank: int = 0, nodes: int = 1, store: tuple[str, int] | None = None
    ) -> dict[int, dict[str, str]]:
        """By rank. With a new port for each start, so that the ranks never meet what their last attempt left behind."""
        if self.ranks is None:
            return {0: self.environment}
        (host, port), first = store or ("127.0.0.1", _free_port()), node_rank * self.ranks
        sizes = {"WORLD_SIZE": nodes * self.ranks, "LOCAL_WORLD_SIZE": self.ranks, "GROUP_WORLD_SIZE": nodes}
        values = {**sizes, "GROUP_RANK": node_rank, "MASTER_ADDR": host, "MASTER_PORT": port}
        shared = self.environment | {name: str(value) for name, value in values.items()}
        return {first + own: {**shared, "RANK": str(first + own), "LOCAL_RANK": str(own)} for own in range(self.ranks)}


def places(environment: Mapping[str, str], replicas: int, ranks: int | None) -> list[Place]:
    shared = {"PYTHONUNBUFFERED": "1", settings.EXIT_WHEN_HUNG_VARIABLE: "1800"}
    if (processes := replicas * (ranks or 1)) > 1:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        # Kubernetes limits a pod's processor time without hiding any core, so the count may be far too high.
        shared["OMP_NUM_THREADS"] = str(min(max(cores // processes, 1), 8))
    shared |= {name: value for name, value in environment.items() if not _belongs_to_torchrun(name)}
    ids, gpus = replica_ids(environment, replicas), _gpus_for_each(environment, replicas, ranks or 1)
    return [
        Place(number, ids[number], ranks, {**shared, **gpus[number], "LIGHTHOUSE_REPLICA_ID": ids[number]})
        for number in range(replicas)
    ]


def ranks_from_scheduler(environment: Mapping[str, str], replicas: int) -> int | None:
    """Kubeflow names a machine's processes in torchrun's variable. They are divided among the machine's replicas."""
    if not (given := environment.get("PET_NPROC_PER_NODE", "").strip()):
        return None
    if given in ("auto", "gpu"):  # For lack of GPUs torchrun would count cores, which a pod sees too many of.
        processes = len(_visible_gpus(environment)) or (replicas if given == "auto" else 0)
    else:
        processes = int(given) if given.isdecimal() else 0
    if not processes or processes % replicas:
        raise ConfigurationError(
            f"PET_NPROC_PER_NODE is {given!r}, which gives no number of processes that --replicas {replicas} "
            "divides: set it to one, or pass --ranks"
        )
    return processes // replicas


def replica_ids(environment: Mapping[str, str], replicas: int) -> list[str]:
    name = environment.get("LIGHTHOUSE_REPLICA_ID", "").strip() or scheduler_task(environment)
    if name and replicas == 1:
        return [settings.replica_name(name)]
    name = name or f"{socket.gethostname()}/{os.getpid()}"
    return [settings.replica_name(f"{name}/{number}") for number in range(replicas)]


def spanning_replica_id(environment: Mapping[str, str]) -> str:
    """The same on all machines of one replica. Under Slurm, they are those of one job or one task of an array."""
    get = environment.get
    if name := get("LIGHTHOUSE_REPLICA_ID", "").strip():
        return name
    if get("SLURM_ARRAY_TASK_ID"):
        return f"slurm-{get('SLURM_ARRAY_JOB_ID')}_{get('SLURM_ARRAY_TASK_ID')}"
    return f"slurm-{get('SLURM_JOB_ID')}" if get("SLURM_JOB_ID") else "0"


def interface_of(host: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(each.address == host for each in addresses)), None)


def scheduler_task(environment: Mapping[str, str]) -> str | None:
    """If this is one of a scheduler's several tasks, a name for it that stays the same when it is started again."""
    get, host = environment.get, socket.gethostname()
    step = f"/{get('SLURM_PROCID')}" if get("SLURM_STEP_NUM_TASKS", "1") != "1" else ""
    if get("SLURM_ARRAY_TASK_ID"):
        return f"slurm-{get('SLURM_ARRAY_JOB_ID')}_{get('SLURM_ARRAY_TASK_ID')}{step}"
    if step:
        return f"slurm-{get('SLURM_JOB_ID')}{step}"
    # An Indexed Job names its pods' hosts JOB-INDEX, unless on hostNetwork.
    if index := get("JOB_COMPLETION_INDEX") or get("PET_NODE_RANK"):
        return host if host.endswith(f"-{index}") else f"{host}/{index}"
    is_in_stateful_set = get("KUBERNETES_SERVICE_HOST") and re.search(r"-\d{1,4}$", host)
    if is_in_stateful_set or get(settings.DEPLOYMENT_VARIABLE):
        return host
    return None


def shared_launch_id(environment: Mapping[str, str], command: Sequence[str], *, interactive: bool) -> str | None:
    """An id that other launchers of this launch have too, and that this one has again after a requeue."""
    if given := environment.get(settings.LAUNCH_VARIABLE, "").strip():
        return given
    job = environment.get("SLURM_ARRAY_JOB_ID") or environment.get("SLURM_JOB_ID")
    if job and scheduler_task(environment):
        return f"slurm-{job}"
    # A batch script may run several commands, and each that is typed under salloc is a launch of its own.
    digest = hashlib.sha256(os.fsencode("\0".join(command))).hexdigest()[:8]
    return f"slurm-{job}-{digest}" if job and not interactive else None


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _belongs_to_torchrun(name: str) -> bool:
    return name in _RANK_VARIABLES or name.startswith(("TORCHELASTIC_", "PET_"))


def _gpus_for_each(environment: Mapping[str, str], replicas: int, ranks: int) -> list[dict[str, str]]:
    """A single replica keeps all that the launcher has. Otherwise each gets one for each of its ranks."""
    gpus = _visible_gpus(environment) if replicas > 1 else []
    if not gpus:
        return [{}] * replicas
    own = ([gpus[(number * ranks + rank) % len(gpus)] for rank in range(ranks)] for number in range(replicas))
    variables = [{"CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(each))} for each in own]
    if len(gpus) < replicas * ranks:
        announce(f"{replicas * ranks} processes have to share {len(gpus)} GPUs, which slows training on them")
        for number, each in enumerate(variables):  # NCCL refuses two processes of one host on one GPU.
            each["NCCL_HOSTID"] = f"{socket.gethostname()}/{os.getpid()}/{number}"
    return variables


def _visible_gpus(environment: Mapping[str, str]) -> list[str]:
    if (listed := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [] if listed.strip() in ("-1", "NoDevFiles") else listed.replace(",", " ").split()
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        found = subprocess.run(query, env=environment, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [str(number) for number, _ in enumerate(found.stdout.split())]
