"""The compose file's topology as plain processes on loopback, with the settings that the file gives them."""

import contextlib
import sys

import httpx

from tests.deploy.shipped import CHART, COMPOSE, ROOT, make_secrets, program
from tests.support.servers import LighthouseServer, RedisServer, Server
from tests.support.waiting import wait_until


def answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


class Sentinel(RedisServer):
    def __init__(self, directory, master):
        super().__init__(directory)
        self.config = directory / f"sentinel-{self.port}.conf"
        self.config.write_text(
            f"port {self.port}\nbind 127.0.0.1\nsentinel monitor main 127.0.0.1 {master.port} 2\n"
            "sentinel down-after-milliseconds main 2000\nsentinel failover-timeout main 5000\n"
        )

    def command(self):
        return [program("redis-server"), str(self.config), "--sentinel"]

    def view(self):
        with self.client() as client:
            return client.sentinel_master("main")


class Proxy(Server):
    def __init__(self, directory, instances):
        super().__init__(directory, "haproxy")
        self.url = f"http://127.0.0.1:{self.port}"
        ports = {"LISTEN_ADDRESS": self.port, "INSTANCE_A": instances[0].port, "INSTANCE_B": instances[1].port}
        self.env.update({name: f"127.0.0.1:{ports[name]}" for name in COMPOSE["services"]["proxy"]["environment"]})

    def command(self):
        return [program("haproxy"), "-db", "-n", "200", "-f", str(ROOT / "deploy/compose/haproxy.cfg")]

    def answers(self):
        return answers(f"{self.url}/healthz")

    def routes_to(self, server):
        lines = [line for line in self.log().splitlines() if f"Server ready/{server} is " in line]
        return not lines or " is UP" in lines[-1]


class Nginx(Proxy):
    """The shipped file, with loopback addresses, in one process."""

    def __init__(self, directory, instances):
        super().__init__(directory, instances)
        self.log_path = directory / "nginx.log"
        config = (ROOT / "deploy/nginx/nginx.conf").read_text().replace("listen 29510", f"listen 127.0.0.1:{self.port}")
        for name, instance in zip(("lighthouse-a", "lighthouse-b"), instances, strict=True):
            config = config.replace(f"{name}:29510", f"127.0.0.1:{instance.port}")
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        config = config.replace("http {", "http {" + "".join(f" {kind}_temp_path nginx-{kind};" for kind in kinds))
        (directory / "nginx.conf").write_text(config)

    def command(self):
        settings = "daemon off; master_process off; pid nginx.pid; error_log stderr;"
        return [program("nginx"), "-p", str(self.directory), "-e", "stderr", "-c", "nginx.conf", "-g", settings]


class Prometheus(Server):
    def __init__(self, directory, instances, interval="5s"):
        super().__init__(directory, "prometheus")
        self.url = f"http://127.0.0.1:{self.port}"
        config = (ROOT / "deploy/compose/prometheus.yml").read_text().replace("/secrets/", f"{directory}/secrets/")
        for name, instance in zip(("lighthouse-a", "lighthouse-b"), instances, strict=True):
            config = config.replace(f"{name}:29510", f"127.0.0.1:{instance.port}")
        (directory / "prometheus.yml").write_text(config.replace("_interval: 5s", f"_interval: {interval}"))
        (directory / "alerts.yml").symlink_to(CHART / "files/alerts.yml")

    def command(self):
        options = ["--config.file=prometheus.yml", "--storage.tsdb.path=prometheus"]
        return [program("prometheus"), *options, f"--web.listen-address=127.0.0.1:{self.port}"]

    def answers(self):
        return answers(f"{self.url}/-/ready")

    def get(self, route, **query):
        return httpx.get(f"{self.url}/api/v1/{route}", params=query, trust_env=False).raise_for_status().json()["data"]


class Program(Server):
    """A command that is not waited for."""

    def __init__(self, directory, name, command, env):
        super().__init__(directory, name, env={"PYTHONUNBUFFERED": "1", **env})
        self.command = lambda: command

    def answers(self):
        return True


class Stack(contextlib.ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.secrets = make_secrets(directory / "secrets")

    def start_sentinels(self):
        """Returns the URL of a master, which has a replica and three Sentinels."""
        self.master = self.enter_context(RedisServer(self.directory, "--repl-diskless-sync-delay", "0"))
        self.standby = self.enter_context(
            RedisServer(self.directory, "--replicaof", "127.0.0.1", str(self.master.port))
        )
        with self.standby.client() as client:
            wait_until(lambda: client.info("replication")["master_link_status"] == "up", "replication")
        self.sentinels = [self.enter_context(Sentinel(self.directory, self.master)) for _ in range(3)]
        wait_until(
            lambda: all((view["num-slaves"], view["num-other-sentinels"]) == (1, 2) for view in self.sentinel_views()),
            "the Sentinels to find each other",
        )
        return f"redis+sentinel://{','.join(f'127.0.0.1:{sentinel.port}' for sentinel in self.sentinels)}/main"

    def sentinel_views(self):
        return [sentinel.view() for sentinel in self.sentinels]

    def start_service(self, redis_url, proxy=Proxy):
        self.instances = [
            self.enter_context(LighthouseServer(self.directory, env=self._environment(name, REDIS_URL=redis_url)))
            for name in ("lighthouse-a", "lighthouse-b")
        ]
        self.proxy = self.enter_context(proxy(self.directory, self.instances))
        headers = {"Authorization": f"Bearer {self.secrets['service/admin-token']}"}
        self.http = self.enter_context(
            httpx.Client(base_url=self.proxy.url, headers=headers, trust_env=False, timeout=60)
        )

    def start_trainer(self, job, *arguments):
        """`arguments` override those in the file."""
        shipped = [word.replace("${DEMO_STEPS:-5000}", "5000") for word in COMPOSE["services"]["trainer"]["command"]]
        command = [sys.executable, str(ROOT / "examples/train.py"), *shipped, *arguments]
        env = self._environment("trainer", URL=self.proxy.url, JOB=job)
        return self.enter_context(Program(self.directory, "trainer", command, env))

    def status(self, job):
        """Empty while the job is unknown or Redis is away."""
        response = self.http.get(f"/v1/jobs/{job}")
        return {} if response.status_code in (404, 503) else response.raise_for_status().json()

    def events(self, job):
        return self.http.get(f"/v1/jobs/{job}/events?limit=500").raise_for_status().json()["events"]

    def _environment(self, service, **overrides):
        shipped = COMPOSE["services"][service]["environment"]
        env = {name: value.replace("/secrets/", f"{self.directory}/secrets/") for name, value in shipped.items()}
        return {**env, **{f"LIGHTHOUSE_{name}": value for name, value in overrides.items()}}
