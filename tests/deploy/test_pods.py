"""The pods that the chart makes, run as plain processes with their own arguments, variables and Secrets."""

import contextlib
import re
import ssl
import sys

import httpx
import pytest
import trustme

from tests.deploy.shipped import ROOT, program, run
from tests.deploy.stack import Program
from tests.support.servers import free_port
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(600)]


class Pod(Program):
    """`moved` maps the cluster's addresses to ones on loopback."""

    def __init__(self, directory, namespace, pod, entrypoint, moved):
        (self.container,) = pod["spec"]["containers"]
        directory = directory / pod["metadata"]["name"]
        self.moved = {**moved, **mount_volumes(directory, namespace, pod)}
        self.variables = {}
        for variable in self.container["env"]:
            self.variables[variable["name"]] = self.expand(value_of(variable, namespace, pod))
        words = [*self.container.get("command", []), *self.container.get("args", [])]
        self.words = [*entrypoint, *map(self.expand, words)]
        super().__init__(directory, "pod", self.words, self.variables)

    def expand(self, text):
        text = re.sub(r"\$\((\w+)\)", lambda match: self.variables[match[1]], text)
        return re.sub("|".join(map(re.escape, self.moved)), lambda match: self.moved[match[0]], text)


def mount_volumes(directory, namespace, pod):
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    places = {}
    for mount in pod["spec"]["containers"][0]["volumeMounts"]:
        (place := directory / mount["name"]).mkdir(parents=True)
        places[mount["mountPath"]] = str(place)
        if source := volumes[mount["name"]].get("secret"):
            data = namespace.secret(source["secretName"])
            for item in source.get("items") or [{"key": key, "path": key} for key in data]:
                (place / item["path"]).write_text(data[item["key"]])
    return places


def value_of(variable, namespace, pod):
    match variable:
        case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
            return namespace.secret(name)[key]
        case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
            return "127.0.0.1"
        case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
            return pod["metadata"]["annotations"][path.split("'")[1]]
    return variable["value"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_pods_of_an_install_with_tls_train_together(namespace, tmp_path, ranks):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    certificate = authority.issue_cert("127.0.0.1")
    pems = {"ca.crt": authority.cert_pem, "tls.crt": certificate.cert_chain_pems[0]}
    pems["tls.key"] = certificate.private_key_pem
    namespace.create_secret("certificate", {key: pem.bytes().decode() for key, pem in pems.items()})
    api_port, redis_port = free_port(), free_port()
    example = {"enabled": True, "image": "trainer", "replicas": 2, "steps": 5, "checkpointClaim": "shared"}
    namespace.install(
        {
            "instances": 1,
            "host": "127.0.0.1",
            "extraEnv": [{"name": "LIGHTHOUSE_PORT", "value": str(api_port)}],
            "tls": {"secretName": "certificate"},
            "torchft": {"enabled": True, "port": free_port()},
            "exampleJob": {**example, "ranks": ranks},
        }
    )
    wait_until(lambda: len(namespace.get("pods")) == 4, "the pods to be admitted")
    moved = {
        "lighthouse-redis:6379": f"127.0.0.1:{redis_port}",
        f"lighthouse.{namespace.name}.svc:29510": f"127.0.0.1:{api_port}",
        "/opt/examples": str(ROOT / "examples"),
    }

    def pods(component, *entrypoint):
        return [Pod(tmp_path, namespace, pod, entrypoint, moved) for pod in namespace.pods(component)]

    (redis,), (server,) = pods("redis", program("env")), pods("server", sys.executable, "-m", "lighthouse")
    trainers = pods("example", sys.executable, str(ROOT / "examples/train.py") if ranks == 1 else "-m")
    for trainer in trainers:
        trainer.words[2] = trainer.words[2].replace("lighthouse-run", "lighthouse_client.launch")
    redis.words += ["--bind", "127.0.0.1", "--port", str(redis_port)]

    def redis_passes(probe):
        *shell, script = redis.container[probe]["exec"]["command"]
        script = script.replace("redis-cli", f"redis-cli -p {redis_port}")
        return run(*shell, script, env=redis.env, check=False).returncode == 0

    def server_passes(probe):
        target = server.container[probe]["httpGet"]
        with contextlib.suppress(httpx.TransportError):
            url = f"{target['scheme'].lower()}://127.0.0.1:{api_port}{target['path']}"
            return httpx.get(url, verify=trust, trust_env=False).is_success

    with server, contextlib.ExitStack() as running:
        wait_until(lambda: server_passes("startupProbe"), server.log)
        assert server_passes("livenessProbe")
        assert not server_passes("readinessProbe")
        assert not redis_passes("livenessProbe")
        running.enter_context(redis)
        wait_until(lambda: redis_passes("readinessProbe") and redis_passes("livenessProbe"), redis.log)
        assert "NOAUTH" in run("redis-cli", "-p", redis_port, "ping", env={}, check=False).stdout
        wait_until(lambda: server_passes("readinessProbe"), server.log)
        for trainer in trainers:
            running.enter_context(trainer)
        for trainer in trainers:
            assert trainer.process.wait(300) == 0, trainer.log()
            assert trainer.log().count("finished at step 5") >= ranks
        assert any(any((trainer.directory / "checkpoints").iterdir()) for trainer in trainers)
