"""Real Redis and lighthouse processes on loopback, which tests may kill, freeze and restart."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import redis

from tests.support.waiting import wait_until


def free_port():
    """A port below the range from which the kernel picks, so that no outgoing connection takes it meanwhile."""
    for _ in range(1000):
        port = 12_000 + int.from_bytes(os.urandom(2)) % 17_000
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
    raise RuntimeError("no free port")


def clean_environment(**extra):
    return {**{name: value for name, value in os.environ.items() if not name.startswith("LIGHTHOUSE_")}, **extra}


def kill_tree(pid):
    """A process that we started and all below it, as when their machine goes."""
    for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class Server:
    def __init__(self, directory, name, port=None, env=None):
        self.port = port or free_port()
        self.directory = Path(directory)
        self.log_path = self.directory / f"{name}-{self.port}.log"
        self.env = clean_environment(**(env or {}))
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.kill()

    def launch(self):
        """Start it, and do not wait for it to answer."""
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(self.command(), stdout=log, stderr=log, env=self.env, cwd=self.directory)

    def start(self):
        self.launch()

        def up():
            assert self.process.poll() is None, f"{self.command()} exited:\n{self.log()}"
            return self.answers()

        try:
            wait_until(up, f"{self.command()} to answer")
        except BaseException:
            self.kill()
            raise
        return self

    def log(self):
        return self.log_path.read_text(errors="replace")

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def terminate(self):
        self.process.terminate()
        return self.process.wait(60)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def restart(self):
        self.kill()
        return self.start()


class RedisServer(Server):
    """Keeps nothing over a restart, unless it is `persistent`."""

    def __init__(self, directory, *arguments, persistent=False, port=None):
        super().__init__(directory, "redis", port)
        self.arguments = arguments
        self.persistent = persistent
        self.url = f"redis://127.0.0.1:{self.port}"

    def command(self):
        program = shutil.which("redis-server")
        assert program, "redis-server is not installed; `make test` installs it"
        storage = ["--appendonly", "yes", "--appenddirname", f"aof-{self.port}"] if self.persistent else []
        base = ["--port", str(self.port), "--bind", "127.0.0.1", "--save", "", "--dbfilename", f"{self.port}.rdb"]
        return [program, *base, *storage, *self.arguments]

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def client(self):
        return redis.Redis(port=self.port, host="127.0.0.1")

    def wipe(self):
        with self.client() as client:
            client.flushall()

    def lose_files(self):
        """A persistent one that is down then starts empty."""
        shutil.rmtree(self.directory / f"aof-{self.port}", ignore_errors=True)


class SentinelServer(RedisServer):
    """A Sentinel that watches a master under the name "main", and fails over on its own vote."""

    def __init__(self, directory, master_port, *lines):
        super().__init__(directory)
        self.config_path = self.directory / f"sentinel-{self.port}.conf"
        watch = [f"sentinel monitor main 127.0.0.1 {master_port} 1", "sentinel down-after-milliseconds main 1000"]
        watch.append("sentinel failover-timeout main 3000")
        self.config_path.write_text("\n".join([f"port {self.port}", "bind 127.0.0.1", *watch, *lines, ""]))

    def command(self):
        return [super().command()[0], str(self.config_path), "--sentinel"]


class LighthouseServer(Server):
    """`lighthouse serve`. Jobs may be founded at once, unless `founding_delay_s` says otherwise (None: the default)."""

    limits = httpx.Limits()

    def __init__(
        self, directory, *arguments, redis_url=None, founding_delay_s=0, host="127.0.0.1", port=None, env=None
    ):
        super().__init__(directory, "lighthouse", port, env)
        self.host = host
        self.arguments = list(arguments)
        if redis_url:
            self.arguments += ["--redis-url", redis_url]
        if founding_delay_s is not None:
            self.arguments += ["--founding-delay-s", str(founding_delay_s)]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60, verify=False, limits=self.limits)

    def __exit__(self, *exception):
        self.http.close()
        self.kill()

    def command(self):
        return [
            sys.executable,
            "-m",
            "lighthouse",
            "serve",
            "--host",
            self.host,
            "--port",
            str(self.port),
            *self.arguments,
        ]

    def answers(self):
        try:
            return self.http.get("/healthz").status_code == 200
        except httpx.TransportError:
            return False

    def status(self, job):
        return self.http.get(f"/v1/jobs/{job}").raise_for_status().json()

    def events(self, job, kind=None):
        events = self.http.get(f"/v1/jobs/{job}/events?limit=500").raise_for_status().json()["events"]
        return [event for event in events if kind in (None, event["kind"])]
