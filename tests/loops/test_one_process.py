"""While members go 3, 2, 3, token-weighted training and its shared numbers are those of one plain process."""

import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lighthouse_client.training import ElasticSampler, ElasticStream, Options
from tests.harness import trainer
from tests.harness.journal import JournaledReplica
from tests.loops.texts import TEXTS, assert_near, gradients, make_model, mean_loss, tokens_in, whole

POISONED = 17  # Its gradient is NaN.


def wrapped(model, way):
    if way == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)
    mesh = init_device_mesh("cpu", (2,))
    for module in (model[1], model[3], model):
        fully_shard(module, mesh=mesh)
    return model


def train(way):
    model, split, history = make_model(), (0, 1), []
    if way in ("fsdp", "ddp"):
        dist.init_process_group("gloo")
        model, split = wrapped(model, way), (dist.get_rank(), 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, foreach=False)

    def update():
        history.append((gradients(model), replica.reduced))
        optimizer.step()

    with JournaledReplica(model, optimizer, update=update, options=Options(bucket_mb=0.001)) as replica:
        if way == "stream":
            data = ElasticStream(replica, [range(n, TEXTS, 5) for n in range(5)], 2, accumulation_steps=2)
        else:
            data = ElasticSampler(replica, TEXTS, 3, global_batch_size=14).loader(range(TEXTS), split)
        for step in replica.steps():
            optimizer.zero_grad()
            seen, counted, loss_sum = torch.zeros(TEXTS, dtype=torch.int64), torch.zeros(TEXTS), 0.0
            for texts, share in data:
                count = tokens_in(texts) if share else 0
                loss = mean_loss(model, texts) * (torch.nan if POISONED in texts else 1)
                replica.set_weight(count)
                loss.backward()
                seen[texts] += share > 0
                counted[texts] += share > 0
                loss_sum += loss.item() * count if count else 0
            trainer.trap("commit")
            count = int(tokens_in(seen.nonzero()))
            if Path(os.environ["JOURNAL"]).with_name("enough").exists():
                replica.finish()
            means = {"loss": loss_sum / (count or 1), "counted": counted / (count or 1)}
            replica.commit(means=means, sums={"seen": seen, f"every {step % 3}": 2**40 + 1})
            time.sleep(0.02)
    torch.save((history, [each.detach() for each in whole(model.parameters())]), os.environ["JOURNAL"] + ".pt")
    if dist.is_initialized():
        dist.barrier()
        os._exit(0)  # DDP's destructor can deadlock with gloo's threads.


def check_against_one_process(history, weights):
    model, seen, left_out = make_model(), torch.zeros(TEXTS), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step, (averaged, reduced) in enumerate(history):
        seen += reduced["seen"]
        assert seen.max() - seen.min() <= 1, "each text is dealt once an epoch"
        assert reduced[f"every {step % 3}"] % (2**40 + 1) == 0 and len(reduced) == 4
        # A mean shows whose texts had weight. Only the replica that held the poisoned one may be missing.
        texts = (reduced["counted"] > 0).nonzero().flatten()
        missing = set(reduced["seen"].nonzero().flatten().tolist()) - set(texts.tolist())
        assert POISONED not in texts and (POISONED in missing or not missing or not tokens_in([*missing]))
        left_out += POISONED in missing and len(texts) > 0
        optimizer.zero_grad()
        if len(texts):
            (loss := mean_loss(model, texts)).backward()
            assert reduced["loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert_near(averaged, gradients(model))
        optimizer.step()
    assert left_out
    assert_near(weights, list(model.parameters()), atol=1e-5)


@pytest.mark.parametrize(("way", "ranks"), [("sampler", 1), ("stream", 1), ("fsdp", 2), ("ddp", 2)])
def test_tokens_count_alike_whoever_holds_them(run, settings, incidents, tmp_path, way, ranks):
    settings(min_replicas=3)
    a, b, c = (run.start_ranks(name, ranks, train, way) for name in "abc")
    run.together(*a, *b, *c)
    settings(min_replicas=1)
    for process in c:
        process.set_trap("commit", "kill")
        process.harmed = True
    for process in c:
        process.exit_code()
    run.together(*a, *b)
    c = run.start_ranks("c", ranks, train, way)
    run.together(*a, *b, *c)
    (tmp_path / "enough").touch()

    assert [each.exit_code() for each in (*a, *b, *c)] == [0] * 3 * ranks, run.logs()
    results = [torch.load(f"{each.journal_path}.pt") for each in (*a, *b, *c)]
    check_against_one_process(*results[0])
    for history, weights in results[1:]:
        same = {"atol": 0, "rtol": 0, "equal_nan": True}
        torch.testing.assert_close((history, weights), (results[0][0][-len(history) :], results[0][1]), **same)
    assert incidents("bad_batch") and "its gradient is not finite" in run.logs()
