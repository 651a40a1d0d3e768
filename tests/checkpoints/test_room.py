"""Saves on a small file system, and in a store that has rules of its own."""

import errno
import os
import shutil
import subprocess
from pathlib import Path
from typing import ClassVar

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile

from lighthouse_client.training.checkpoints import catalog
from tests.checkpoints.test_saves import steps_in
from tests.checkpoints.test_sharding import laid_out
from tests.checkpoints.trainers import PATIENCE_S, Net, Trainer, assert_equal, on_ranks
from tests.loops.conftest import incidents, members  # noqa: F401
from tests.support.replicas import together
from tests.support.waiting import wait_until

SLACK_BYTES = 8192


@pytest.fixture
def disk(tmp_path):
    """A folder on a tmpfs of 16 MB. Another process holds its mount namespace, and it is reached through /proc."""
    (mount := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=16m tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, mount]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline(), "these tests need a mount namespace"
        yield Path(f"/proc/{holder.pid}/root{mount}/saves")


def fill(disk):
    (disk.parent / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - SLACK_BYTES))


def large(seed=0):
    """Its frozen part is larger than the rest of a save."""
    model = Net(seed)
    model.wide, model.table = torch.nn.Linear(100, 100), torch.nn.Embedding(1000, 100).requires_grad_(False)
    return model


def saved(disk, keep, count):
    trainer = Trainer(disk, large(), keep=keep)
    for _ in range(count):
        trainer.train().save()
    trainer.checkpoints.close(PATIENCE_S)
    return trainer


@pytest.mark.parametrize(("keep", "room"), [(2, 2), (3, 3), (5, 2)])
def test_an_old_save_makes_room(disk, keep, room):
    trainer = saved(disk, keep, room)
    (frozen,) = {each.stat().st_ino for each in disk.glob("*/frozen-*")}
    fill(disk)
    for step in range(room + 1, room + 4):
        trainer.train().save()
        assert steps_in(disk) == list(range(step - room + 1, step + 1))
    assert {each.stat().st_ino for each in disk.glob("*/frozen-*")} == {frozen}
    assert_equal(Trainer(disk, large(1)).resume().train().whole(), trainer.train().whole())


@pytest.mark.parametrize("keep", [1, 3])
def test_the_last_whole_save_stays_though_the_next_does_not_fit(disk, keep):
    trainer = saved(disk, keep, keep)
    expected = trainer.whole()
    fill(disk)
    trainer.extra["more"] = torch.zeros(1 << 20)
    assert not trainer.checkpoints.save_now(trainer.train().position, PATIENCE_S)
    assert "No space left on device. The last whole save is never removed" in trainer.checkpoints.take_failure()
    assert steps_in(disk) == [keep]
    assert_equal(Trainer(disk, large(1)).resume().whole(), expected)


@pytest.mark.parametrize("harm", [".metadata", "rank-0.json"])
def test_an_unfinished_or_damaged_save_makes_room_before_a_good_one(disk, harm):
    saved(disk, 3, 3)
    fill(disk)
    next(disk.glob(f"step-*3.quorum*/{harm}")).unlink()
    trainer = Trainer(disk, large(1), keep=3).resume()
    trainer.train(2).save()
    assert steps_in(disk) == [1, 2, 4]


def test_another_historys_save_makes_no_room(disk):
    trainer = saved(disk, 2, 2)
    next(disk.glob("step-*1.quorum*")).rename(disk / "step-000000001.quorum-0.commit-1.ranks-1.other")
    fill(disk)
    assert not trainer.checkpoints.save_now(trainer.train().position, PATIENCE_S)
    assert steps_in(disk) == [1, 2]


def test_a_save_that_is_finished_while_another_replica_makes_room_stays(disk, monkeypatch):
    trainer = saved(disk, 2, 2)
    first, second = sorted(disk.glob("step-*"))
    (second / ".metadata").rename(second / "nearly")
    fill(disk)
    rename = trainer.checkpoints.directory.rename

    def finish_and_prune_first(*names):
        (second / "nearly").rename(second / ".metadata")
        shutil.rmtree(first)
        rename(*names)

    monkeypatch.setattr(trainer.checkpoints.directory, "rename", finish_and_prune_first)
    trainer.train().save()
    assert steps_in(disk) == [2, 3]


def save_on_ranks(ranks, disk):
    trainer, seen = Trainer(disk, laid_out("fsdp", large(), ranks.size), ranks=ranks), []
    for step in range(1, 10):
        trainer.train().save()
        if step == 3 and ranks.rank == 0:
            fill(disk)
        seen.append(steps_in(disk))
        ranks.any(False)
    return seen[2:], trainer.whole()


def test_ranks_that_run_out_of_room_together_remove_one_save(disk, tmp_path):
    (seen, last), *_ = on_ranks(tmp_path, 3, save_on_ranks, disk)
    assert seen == [[step - 2, step - 1, step] for step in range(3, 10)]
    assert_equal(Trainer(disk, large(1)).resume().whole(), last)


def test_replicas_that_save_at_once_on_a_full_disk_leave_a_whole_save_of_their_step(disk):
    first = saved(disk, 3, 3)
    pair = [first, Trainer(disk, large(1), keep=3).resume()]
    fill(disk)
    for _ in range(4):
        positions = [each.train().position for each in pair]
        calls = [
            lambda each=each, at=at: each.checkpoints.save_now(at, PATIENCE_S)
            for each, at in zip(pair, positions, strict=True)
        ]
        assert any(together(*calls))
        assert_equal(Trainer(disk, large(1)).resume().whole(), first.whole())


class Upload(AbstractBufferedFile):
    """As s3fs's, it sends all that it has buffered as one part."""

    def _initiate_upload(self):
        self.parts = []

    def _upload_chunk(self, final=False):
        self.parts.append(self.buffer.getvalue())
        if final:
            if len(set(map(len, self.parts[:-1]))) > 1 or len(self.parts[-1]) > len(self.parts[0]):
                raise OSError(errno.EINVAL, "All non-trailing parts must have the same length.")
            MemoryFileSystem._open(self.fs, self.path, "wb", data=b"".join(self.parts)).commit()
            self.fs.most_parts.append(len(self.parts))


class Strict(MemoryFileSystem):
    """It has Cloudflare R2's rule for parts. As with s3fs, a bulk delete says nothing of the keys that it refuses."""

    protocol = "strict"
    most_parts: ClassVar = []
    refusals: ClassVar = []
    may_delete = True

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("strict://"))

    def _open(self, path, mode="rb", **options):
        return Upload(self, path, mode, block_size=10_000) if mode == "wb" else super()._open(path, mode, **options)

    def rm(self, path, **options):
        if self.may_delete:
            super().rm(path, **options)

    def rm_file(self, path):
        if not self.may_delete:
            self.refusals.append(path)
            raise PermissionError("Access Denied")
        super().rm_file(path)


@pytest.fixture
def bucket(job):
    fsspec.register_implementation("strict", Strict, clobber=True)
    return f"strict://{job}"


def test_a_large_save_goes_up_in_parts_of_one_size(bucket):
    trainer = saved(bucket, 1, 2)
    assert max(Strict.most_parts) > 10
    assert_equal(Trainer(bucket, large(1)).resume().whole(), trainer.whole())


def test_a_pile_is_named_once_is_not_tried_whole_each_time_and_goes_when_it_may(bucket, monkeypatch):
    monkeypatch.setattr(Strict, "may_delete", False)
    trainer = saved(bucket, 1, 6)
    checkpoints = trainer.checkpoints
    assert "since deleting fails: Access Denied" in checkpoints.take_pruning_failure()
    Strict.refusals.clear()
    trainer.train().save()
    assert (checkpoints.take_pruning_failure(), checkpoints.take_failure(), len(Strict.refusals)) == (None, None, 2)
    monkeypatch.setattr(Strict, "may_delete", True)
    trainer.train().save()
    assert [each.step for each in catalog.find(checkpoints.directory)] == [8]


def test_a_folder_that_cannot_be_emptied_is_named_too(tmp_path, monkeypatch):
    def refuse(path, unlink=os.unlink, **options):
        if str(path) == "rank-0.distcp":
            raise PermissionError(errno.EPERM, "Operation not permitted")
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", refuse)
    assert "Operation not permitted" in saved(tmp_path, 1, 2).checkpoints.take_pruning_failure()


def test_a_pile_is_one_event_and_its_saver_goes_on_saving(bucket, monkeypatch, members, incidents, caplog):  # noqa: F811
    monkeypatch.setattr(Strict, "may_delete", False)

    def script(name, replica_of):
        model = torch.nn.Linear(2, 1)
        saves = {"checkpoint_dir": bucket, "checkpoint_every": 1, "options": {"keep_checkpoints": 1}}
        with replica_of(model, torch.optim.SGD(model.parameters()), **saves) as replica:
            for _ in replica.steps(6):
                replica._context.checkpoints.close(PATIENCE_S)
                model(torch.ones(2)).backward()
                replica.commit()
            return replica._context.checkpoints.last_saved is not None

    assert sorted(members("ab", script)) == [False, True]
    (event,) = wait_until(lambda: incidents("save_failed"))
    assert "saving works, but old saves pile up" in event["detail"]
    assert caplog.text.count("pile up") == 1
