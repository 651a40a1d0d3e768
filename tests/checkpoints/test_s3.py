"""Saves in a bucket of a real S3 server, MinIO, on loopback. Run by `make test-s3`."""

import json
import os
import shutil
import signal

import fsspec
import httpx
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from lighthouse_client import ConfigurationError
from lighthouse_client.training.checkpoints import catalog, format2
from lighthouse_client.training.checkpoints.export import main as export
from lighthouse_client.training.checkpoints.storage import open_directory
from tests.checkpoints.test_sharding import go_on, with_two_optimizers
from tests.checkpoints.trainers import PATIENCE_S, Net, Trainer, assert_equal, on_ranks
from tests.harness import trainer
from tests.harness.run import Run
from tests.support.servers import Server, free_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.s3

USER, PASSWORD = "test-user", "test-password"


class Minio(Server):
    def __init__(self, directory):
        env = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        super().__init__(directory, "minio", env={**env, "HOME": str(directory)})
        self.url = f"http://127.0.0.1:{self.port}"

    def command(self):
        assert shutil.which("minio"), "minio is not on the PATH: run make test-s3"
        console = f"--console-address=127.0.0.1:{free_port()}"
        return ["minio", "server", "--quiet", f"--address=127.0.0.1:{self.port}", console, str(self.directory / "data")]

    def answers(self):
        try:
            return httpx.get(f"{self.url}/minio/health/cluster", trust_env=False).is_success
        except httpx.TransportError:
            return False


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as minio:
        yield minio


@pytest.fixture
def url(server, job, monkeypatch):
    """Of a folder in a new bucket. Nothing of a developer's own account is in reach."""
    for name in [
        name for name in os.environ if name.upper().endswith("_PROXY") or name.startswith(("AWS_", "FSSPEC_"))
    ]:
        monkeypatch.delenv(name)
    settings = {"ACCESS_KEY_ID": USER, "SECRET_ACCESS_KEY": PASSWORD, "ENDPOINT_URL": server.url}
    settings |= {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1", "MAX_ATTEMPTS": "1"}
    for name, value in (settings | {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setattr(fsspec.config, "conf", {})
    fsspec.filesystem("s3", skip_instance_cache=True).mkdir(job)
    return f"s3://{job}/runs/7"


def saved_steps(url):
    directory = open_directory(url)
    return [each.step for each in catalog.find(directory) if catalog.is_whole(directory, each)]


def test_saves_are_pruned_resharded_exported_and_read_by_torch(url, tmp_path, monkeypatch):
    first = with_two_optimizers(url, Net())
    first.train().save()
    written, write = [], first.checkpoints.directory.write
    monkeypatch.setattr(first.checkpoints.directory, "write", lambda *call: (written.append(call[0]), write(*call)))
    for _ in range(3):
        folder = first.train().save()
    assert written and not any("frozen" in path for path in written)
    assert [each.step for each in catalog.find(open_directory(url))] == [4, 3, 2]

    by_torch = {"model": Net(1).state_dict()}
    dcp.load(by_torch, checkpoint_id=folder, no_dist=True)
    assert_equal(by_torch["model"], first.model.state_dict())

    (on_two,), _ = on_ranks(tmp_path, 2, go_on, url, ["fsdp"])
    torch.testing.assert_close(on_two, first.train().whole())
    assert export([url, "--list"]) == export([url, str(tmp_path / "out")]) == 0
    torch.testing.assert_close(load_file(tmp_path / "out"), dict(first.model.state_dict()))


def test_a_mistyped_bucket_or_password_is_refused_at_once(url, monkeypatch):
    with pytest.raises(ConfigurationError, match="bucket does not exist"):
        Trainer("s3://mistyped/run", Net())
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(ConfigurationError, match="signature"):
        Trainer(url, Net())


def test_an_outage_fails_a_save_and_is_not_taken_for_damage_or_for_an_empty_bucket(url, server):
    first = Trainer(url, Net())
    first.train().save()
    checkpoints, checkpoint = first.checkpoints, first.checkpoints.newest()
    server.kill()
    try:
        assert not checkpoints.save_now(first.train().position, PATIENCE_S)
        assert "could not save s3://" in checkpoints.take_failure()
        for attempt in (checkpoints.newest, lambda: checkpoints.load(checkpoint, pytest.fail)):
            with pytest.raises(OSError):
                attempt()
    finally:
        server.start()
    assert first.resume().step == 1


def test_the_parts_of_a_large_file_have_one_size(url, job):
    """Cloudflare R2 refuses any others."""
    trainer = Trainer(url, Net(), extra={"large": [torch.rand(size << 20) for size in (3, 14, 9, 7)]})
    key = f"{trainer.train().save()}/rank-0.distcp".removeprefix(f"s3://{job}/")
    store = fsspec.filesystem("s3", skip_instance_cache=True)
    parts = [store.call_s3("head_object", Bucket=job, Key=key, PartNumber=number) for number in (1, 2, 3)]
    assert parts[0]["PartsCount"] == 3
    assert parts[0]["ContentLength"] == parts[1]["ContentLength"] > parts[2]["ContentLength"]
    assert_equal(Trainer(url, Net(1)).resume().whole(), trainer.whole())


def test_saves_that_may_not_be_deleted_are_written_and_named(url, job, monkeypatch):
    allowed = ["s3:GetObject", "s3:PutObject", "s3:ListBucket"]
    resources = [f"arn:aws:s3:::{job}", f"arn:aws:s3:::{job}/*"]
    rule = {"Effect": "Allow", "Principal": {"AWS": ["*"]}, "Action": allowed, "Resource": resources}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    fsspec.filesystem("s3", skip_instance_cache=True).call_s3("put_bucket_policy", Bucket=job, Policy=policy)
    monkeypatch.setattr(fsspec.config, "conf", {"s3": {"anon": True}})
    trainer = Trainer(url, Net(), keep=1)
    for _ in range(3):
        trainer.train().save()
    assert saved_steps(url) == [3, 2, 1]
    assert "since deleting fails: Access Denied" in trainer.checkpoints.take_pruning_failure()


def train_until_killed_in_an_upload(script):
    """With a trap at "upload", it dies just after handing over its largest tensor, part of which is then uploaded."""
    around, sizes = format2._Envelope.around, [0]

    def watched(tensor):
        if sizes[-1] > 50 << 20:
            trainer.trap("upload")
        sizes.append(tensor.nbytes)
        return around(tensor)

    class Large(trainer.Net):
        def __init__(self, ballast):
            super().__init__()
            self.register_buffer("large", torch.zeros(15 << 20), persistent=True)

    format2._Envelope.around, trainer.Net = watched, Large
    trainer.train(script)


def test_a_kill_in_mid_upload_leaves_the_save_before(url, lighthouse, job, tmp_path):
    lighthouse.http.put(f"/v1/jobs/{job}", json={"progress_grace_s": 0}).raise_for_status()
    with Run(lighthouse.url, job, tmp_path) as run:
        run.function = train_until_killed_in_an_upload
        run.configure(sampler={}, replica={"checkpoint_dir": url, "checkpoint_every": 5})
        run.allow(5)
        a = run.start("a")
        wait_until(lambda: saved_steps(url) == [5], run.logs)
        a.set_trap("upload", "kill")
        run.allow(10)
        assert a.exit_code() == -signal.SIGKILL
        (upload,) = fsspec.filesystem("s3", skip_instance_cache=True).list_multipart_uploads(job)
        assert "step-000000010" in upload["Key"] and saved_steps(url) == [5]

        run.configure(steps=12)
        run.allow(12)
        b = run.start("b")
        assert b.exit_code() == 0
        assert (b.records("begin")[0]["step"], saved_steps(url)[0]) == (5, 12)
        redone = [next(each for each in process.records("commit") if each["step"] == 10) for process in (a, b)]
        assert redone[0]["digest"] == redone[1]["digest"]
        run.check()
