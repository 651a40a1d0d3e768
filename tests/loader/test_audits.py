"""Real members, one of which computes wrong gradients, and sound ones whose data is wild."""

import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lighthouse_client.training import ElasticLoader, ElasticSampler, ElasticStream, Options
from tests.harness import journal
from tests.support.waiting import wait_until

TEXTS, STEPS = 2000, 40


def is_set_aside(incidents, name):
    return [each["replica_id"] for each in incidents("set_aside")] == [name]


@pytest.mark.parametrize("wrapper", [None, "fsdp"])
def test_a_huge_gradient_is_never_committed_and_its_member_is_named(elastic, incidents, lighthouse, job, wrapper):
    elastic.configure(wrong_by=1000, wrapper=wrapper, batches_per_step=6)
    a, b, c = elastic.launch()
    a.set_trap("gradient", "refuse")
    wait_until(lambda: is_set_aside(incidents, "a"), elastic.run.logs)
    elastic.at_work(b, c)
    assert [each["replica_id"] for each in incidents("bad_gradients")] == ["a"]
    samples = [line for line in lighthouse.http.get("/metrics").text.splitlines() if job in line]
    assert any('kind="bad_gradients"' in line and line.endswith((" 1", " 1.0")) for line in samples)
    for each in elastic.run.processes:
        if each.name == "a":
            each.kill()
    elastic.assert_plain_result()


def test_an_opposite_gradient_is_found_by_the_next_audit(elastic, incidents):
    elastic.configure(wrong_by=-1, dropout=0.2, options={"audit_every": 10})
    a, b, c = elastic.launch()
    b.set_trap("gradient", "refuse")
    wait_until(lambda: is_set_aside(incidents, "b"), elastic.run.logs)
    elastic.at_work(a, c)
    [event], began = incidents("bad_gradients"), next(each for each in b.records() if each["kind"] == "trap")
    wrong = [each for each in b.records("commit") if each["at"] > began["at"]]
    assert event["replica_id"] == "b" and len(wrong) <= 10


def test_audits_change_no_result(elastic):
    elastic.configure(loader="iterable", options={"audit_every": 2})
    a, b, c = elastic.launch()
    elastic.kill(b)
    elastic.at_work(a, c)
    elastic.assert_plain_result()


class ByRank:
    def __init__(self, replica, shard):
        self.replica = replica

    def __iter__(self):
        yield torch.arange(2) + 6 * self.replica.step + 2 * self.replica.rank, 1


def texts_of(lines):
    return torch.tensor([each["text"] for each in lines])


SOURCES = {
    "loader": lambda replica, _: ElasticLoader(replica, DataLoader(range(TEXTS), 2, True), batches_per_step=3),
    "sampler": lambda replica, _: ElasticSampler(replica, TEXTS, batch_size=2).loader(range(TEXTS)),
    "stream": lambda replica, shard: ElasticStream(replica, [shard], batch_size=2, collate_fn=texts_of),
    "by rank": ByRank,
}


def fine_tune(kind, shard):
    """A bf16 transformer with dropout. One text in 40 has a loss that is 300 times the others'."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2, batch_first=True)
    model = nn.Sequential(nn.Embedding(50, 16), layer, nn.Linear(16, 50)).bfloat16()
    optimizer, tokens = torch.optim.AdamW(model.parameters(), 3e-3), torch.randint(50, (TEXTS, 9))
    options = Options(audit_every=3)
    with journal.JournaledReplica(model, optimizer, update=optimizer.step, options=options, min_replicas=3) as replica:
        batches = SOURCES[kind](replica, shard)
        for step in replica.steps(STEPS):
            optimizer.zero_grad()
            for texts, share in batches:
                logits = model(tokens[texts, :-1]).float().transpose(1, 2)
                losses = nn.functional.cross_entropy(logits, tokens[texts, 1:], reduction="none").mean(1)
                ((losses * torch.where(texts % 40 == 7, 300, 1)).mean() * share).backward()
            if replica.commit():
                journal.write("trained", step=step, texts=texts.tolist())


@pytest.mark.parametrize("kind", SOURCES)
def test_dropout_spikes_and_bf16_raise_no_alarm_and_hard_batches_are_trained_on(run, incidents, tmp_path, kind):
    (shard := tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in range(TEXTS)))
    members = [run.start(name, fine_tune, kind, shard) for name in "abc"]
    assert [each.exit_code() for each in members] == [0] * 3, run.logs()
    assert not incidents("bad_gradients") and not incidents("set_aside") and not incidents("drift")
    texts = [text for each in members for record in each.records("trained") for text in record["texts"]]
    assert len(set(texts)) == len(texts) == 6 * STEPS and any(text % 40 == 7 for text in texts)
    assert len(members[0].records("begin")) >= STEPS + STEPS // 3, "there were audits"
