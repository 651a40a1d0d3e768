"""What the workers of real agents get, and what `--rdzv-conf` may say."""

import re

import pytest
from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from lighthouse_client import ConfigurationError
from tests.harness.run import EXAMPLES
from tests.support.waiting import wait_until

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def test_restarted_workers_share_a_new_round_id_and_see_no_key_of_an_earlier_round_nor_the_agents(run):
    def store_of(worker):
        return TCPStore(worker["MASTER_ADDR"], int(worker["MASTER_PORT"]))

    a, b = (run.start(name, "2", "--max-restarts", "1") for name in "ab")
    first = run.training(a, b)
    assert all("lighthouse/agent/" in key for key in store_of(first[0]).list_keys())
    store_of(first[0]).set("left-over", "1")
    assert store_of(first[1]).check(["left-over"])

    b.put("crash")
    second = run.training(a, b, after=first)
    assert not store_of(second[1]).check(["left-over"])
    (before,), (after,) = ({int(worker["LIGHTHOUSE_ROUND"]) for worker in workers} for workers in (first, second))
    assert after > before


@pytest.mark.parametrize("use_agent_store", ["true", "false"])
def test_the_plain_ddp_example_goes_on_when_rank_0_dies(run, tmp_path, use_agent_store):
    command = [str(EXAMPLES / "torchrun_elastic.py"), f"--checkpoint={tmp_path / 'saved.pt'}", "--steps=40"]
    options = {"conf": f"use_agent_store={use_agent_store}", "env": LOOPBACK, "command": command}
    a, b = (run.start(name, "1:2", "--max-restarts", "1", **options) for name in "ab")
    wait_until(lambda: "saved step 10" in a.log(), lambda: a.log() + b.log(), 150)
    run.lighthouse.http.put(f"/v1/jobs/{run.job}", json={"last_call_s": 0})
    a.kill_with_workers()

    assert b.exit_code() == 0
    assert re.search(r"rank 1 of 2 starts at step 0.*rank 0 of 1 starts at step [1-4]0.*has finished", b.log(), re.S)


def test_a_replica_of_two_nodes_trains_under_the_backend(run):
    options = {"env": {**LOOPBACK, "LIGHTHOUSE_JOB": f"{run.job}-replicas"}}
    nodes = [run.start(name, "2", command=[str(EXAMPLES / "sharded.py"), "--steps=3"], **options) for name in "ab"]
    wait_until(lambda: not any(node.process.is_alive() for node in nodes), nodes[0].log, 150)
    assert all("finished at step 3" in node.log() and node.exit_code() == 0 for node in nodes), nodes[0].log()


@pytest.fixture
def handler(monkeypatch, lighthouse):
    for name in ("LIGHTHOUSE_URL", "LIGHTHOUSE_TORCHRUN_JOB"):  # So that they are put back afterwards.
        monkeypatch.setenv(name, "")

    def make(run_id="job", nodes=(2, 3), **conf):
        return get_rendezvous_handler(RendezvousParameters("lighthouse", lighthouse.url, run_id, *nodes, **conf))

    return make


def test_torchruns_default_run_id_gets_a_warning(handler, caplog):
    backend = handler("none")
    assert "--rdzv-id is not set" in caplog.text
    assert backend.num_nodes_waiting() == 0 and backend.shutdown()


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        ({"last_call": "3"}, "has no option 'last_call'"),
        ({"read_timeout": "soon"}, "read_timeout must be"),
        ({"node_unit": "4"}, "no multiple of node_unit=4 lies within --nnodes 2:3"),
        ({"join_timeout": "5", "last_call_timeout": "9"}, "join_timeout=5 must be above last_call_timeout=9"),
    ],
)
def test_options_that_cannot_work_are_refused(handler, conf, message):
    with pytest.raises(ConfigurationError, match=message):
        handler(**conf)
