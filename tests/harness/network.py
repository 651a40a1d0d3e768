"""A lighthouse and trainers on hosts of their own: network namespaces around a bridge, with no route out."""

import contextlib
import ctypes
import multiprocessing.forkserver
import os
import subprocess

from tests.harness.run import Run
from tests.support.servers import LighthouseServer, RedisServer

HOSTS = {"lighthouse": "198.18.0.1", "a": "198.18.0.11", "b": "198.18.0.12", "c": "198.18.0.13"}


def enter(path):
    """Move this thread, and whatever it starts, into a namespace."""
    with open(path) as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter {path}")


def inside(path, function, *arguments):
    enter(path)
    del os.environ["GLOO_SOCKET_IFNAME"]
    function(*arguments)


class Network(contextlib.ExitStack):
    """While it is open, the calling thread is on the lighthouse's host."""

    def __init__(self, directory, job):
        super().__init__()
        self._directory, self._job = directory, job
        self._names = {host: f"lighthouse-{os.getpid()}-{host}" for host in HOSTS}

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            multiprocessing.forkserver.ensure_running()  # Or later tests' processes would be born in here.
            self._wire()
            home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
            self.callback(os.close, home)
            self.callback(enter, f"/proc/self/fd/{home}")
            enter(self._path("lighthouse"))
            redis = self.enter_context(RedisServer(self._directory))
            server = LighthouseServer(
                self._directory, "--allow-no-token", redis_url=redis.url, host=HOSTS["lighthouse"]
            )
            self.lighthouse = self.enter_context(server)
            self.run = self.enter_context(Run(server.url, self._job, self._directory))
            undo.pop_all()
        return self

    def launch(self, names):
        """Like `Run.launch`, with each replica on the host of its name."""
        run = self.run
        processes = [run.start(name, inside, self._path(name), run.function, run.script) for name in names]
        run.together(*processes)
        return processes

    def cut(self, host, *others):
        """Drop every packet between one host and the others, with no word to either side."""
        addresses = ", ".join(HOSTS[other] for other in others)
        chains = (
            f"chain {hook} {{ type filter hook {hook} priority 0; ip {side} {{ {addresses} }} drop; }};"
            for hook, side in (("input", "saddr"), ("output", "daddr"))
        )
        self._in(host, "nft", f"table ip cut {{ {' '.join(chains)} }}")

    def mend(self):
        for host in HOSTS:
            self._in(host, "nft", "flush ruleset")

    def _path(self, host):
        return f"/run/netns/{self._names[host]}"

    def _in(self, host, *command):
        subprocess.run(["ip", "netns", "exec", self._names[host], *command], check=True)

    def _wire(self):
        def ip(host, words):
            self._in(host, "ip", *words.split())

        for host, name in self._names.items():
            subprocess.run(["ip", "netns", "add", name], check=True)
            self.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
            ip(host, "link set lo up")
            if host == "lighthouse":
                ip(host, "link add wire type bridge")
            else:
                ip("lighthouse", f"link add to-{host} type veth peer name wire netns {name}")
                ip("lighthouse", f"link set to-{host} master wire up")
            ip(host, f"address add {HOSTS[host]}/24 dev wire")
            ip(host, "link set wire up")
