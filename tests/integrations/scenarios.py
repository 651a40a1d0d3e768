"""Faults at exact steps of a framework's script, and the same script with the stock framework to judge them by.

A script is `function(directory, options)`, where `options` are for `Replica`, or None for the stock framework. It calls
`after_step` as soon as the weights have changed, and `report` at its end.
"""

import functools
import gc
import importlib
import os
import re

import torch

from lighthouse_client.training import Options
from tests.harness import journal
from tests.harness.run import Run
from tests.harness.trainer import trap
from tests.support.waiting import wait_until

# Asking before every step makes a newcomer join at a known one. Audits must leave a framework's loop as it is.
OPTIONS = {"options": Options(ask_every_step=True, audit_every=3)}
VOCABULARY = 32


def scripts_of(module):
    """Gives a module's scripts by name, so that the test's own process need not import the framework."""
    return lambda name, **keywords: functools.partial(_run, f"tests.integrations.{module}", name, **keywords)


def _run(module, name, *arguments, **keywords):
    gc.freeze()  # The frameworks call gc.collect(), which would walk through all that the fork server has imported.
    getattr(importlib.import_module(module), name)(*arguments, **keywords)


def sequences(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 14, (count,), generator=generator).tolist()
    return [torch.randint(1, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def padded(rows, value=0):
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=value)


def tokens_and_targets(rows):
    return padded([row[:-1] for row in rows]), padded([row[1:] for row in rows], -100)


def count_targets(batch):
    return (batch[1] != -100).sum()


def tiny_network():
    """Its large weights are most of its state, so that it can have a rolling heal."""
    torch.manual_seed(0)
    layers = [torch.nn.Embedding(VOCABULARY, 32), torch.nn.Linear(32, 256), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(256, VOCABULARY))


def token_loss(network, batch, reduction="mean"):
    return torch.nn.functional.cross_entropy(network(batch[0]).transpose(1, 2), batch[1], reduction=reduction)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def become_rank():
    """Returns the replica's number of ranks."""
    if "RANK" in os.environ:
        os.environ |= {"LOCAL_RANK": os.environ["RANK"], "OMP_NUM_THREADS": "1"}
    return int(os.environ.get("WORLD_SIZE", 1))


def offer_fsdp_on_cpu():
    """Accelerate offers it only on accelerators."""
    import accelerate

    accelerate.PartialState._shared_state["distributed_type"] = accelerate.DistributedType.MULTI_GPU


def after_step(step):
    journal.write("step", step=step)
    trap("step", step)


def report(model, **results):
    weights = {name: getattr(each, "full_tensor", each.detach)() for name, each in model.state_dict().items()}
    torch.save({"weights": weights, **results}, f"{os.environ['JOURNAL']}.pt")


def result(process):
    assert process.exit_code() == 0, process.log()
    return torch.load(f"{process.journal_path}.pt", weights_only=False)


def steps(process, kind="step"):
    return [record["step"] for record in process.records(kind)]


def assert_close(actual, expected):
    """Of nested numbers, text and tensors."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_close(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), (actual, expected)
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
    elif isinstance(expected, float | torch.Tensor):
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    else:
        assert actual == expected


class Scenario(Run):
    def __init__(self, lighthouse, job, directory):
        super().__init__(lighthouse.url, job, directory)
        self.lighthouse = lighthouse
        self.output, self.stock_output = directory / "job", directory / "stock"

    def configure_job(self, **settings):
        self.lighthouse.http.put(f"/v1/jobs/{self.job}", json=settings).raise_for_status()

    def call(self, function, *arguments):
        process = self.start("alone", function, *arguments)
        assert process.exit_code() == 0, process.log()
        return process

    def replica(self, name, script, arguments=None):
        return self.start(name, script, self.output, {**OPTIONS, **(arguments or {})})

    def stock(self, script):
        return result(self.start("stock", script, self.stock_output, None))

    def pair(self, script, arguments, traps):
        """Replicas a and b, which begin together. `a` is the writer. `traps` are (name, point, action, step)."""
        self.configure_job(min_replicas=3)
        pair = {name: self.replica(name, script, arguments) for name in "ab"}
        for name, *setting in traps:
            pair[name].set_trap(*setting)
        for process in pair.values():
            self.await_asking(process)
        self.configure_job(min_replicas=1)
        return pair.values()

    def await_asking(self, process):
        def asking():
            assert process.process.is_alive(), process.log()
            replicas = self.lighthouse.http.get(f"/v1/jobs/{self.job}").json()["replicas"]
            return any(each["replica_id"] == process.name and each["role"] == "waiting" for each in replicas)

        wait_until(asking, self.logs, self.patience_s)

    def kill_and_restart(self, script, killed_at, back_at, arguments=None):
        """The writer dies after one step, before it has logged or saved it. Returns the survivor and the newcomer."""
        traps = [("a", "step", "kill", killed_at), ("b", "step", "hang", back_at)]
        a, b = self.pair(script, arguments, traps)
        b.await_trap()
        again = self.replica("a", script, arguments)
        self.await_asking(again)
        b.clear_trap("step")
        assert [b.exit_code(), again.exit_code()] == [0, 0], self.logs()
        assert steps(a) == list(range(1, killed_at + 1))
        assert steps(b) == list(range(1, len(steps(b)) + 1)), "the framework has seen a discarded step"
        assert steps(again)[0] > back_at and steps(again)[-1] == steps(b)[-1]
        return b, again

    def kill_and_restart_ranks(self, script):
        """Of two replicas of two ranks, the writer loses a rank after step 4. Returns the ranks that finish."""

        def start(name):
            return self.start_ranks(name, 2, script, self.output, OPTIONS)

        self.configure_job(min_replicas=3)
        a, b = start("a"), start("b")
        a[1].set_trap("step", "kill", 4)
        b[0].set_trap("step", "hang", 5)
        for first, _ in (a, b):
            self.await_asking(first)
        self.configure_job(min_replicas=1)
        b[0].await_trap()
        assert a[0].exit_code() != 0
        again = start("a")
        self.await_asking(again[0])
        b[0].clear_trap("step")
        return [*b, *again]

    def freeze(self, script, frozen_at, back_at, arguments=None):
        """The writer falls behind, and then goes on."""
        a, b = self.pair(script, arguments, [("a", "step", "hang", frozen_at), ("b", "step", "hang", back_at)])
        a.await_trap()
        self.configure_job(join_timeout_s=3)
        b.await_trap()
        self.configure_job(join_timeout_s=60)
        a.clear_trap("step")
        self.await_asking(a)
        b.clear_trap("step")
        return a, b

    def freeze_and_thaw(self, script, frozen_at, back_at, arguments=None):
        """The writer is healed in the middle of its loop."""
        a, b = self.freeze(script, frozen_at, back_at, arguments)
        assert [a.exit_code(), b.exit_code()] == [0, 0], self.logs()
        assert back_at not in steps(a) and steps(a)[-1] == steps(b)[-1]
        return a, b

    def preempt_and_resume(self, script, at, arguments=None):
        """Both get SIGTERM, and one replica then does the rest. Returns that one."""
        a, b = self.pair(script, arguments, [(name, "step", "terminate", at) for name in "ab"])
        assert [a.exit_code(), b.exit_code()] == [75, 75], self.logs()
        again = self.replica("c", script, arguments)
        assert again.exit_code() == 0, self.logs()
        assert steps(again)[0] == max(steps(a) + steps(b)) + 1, "a step was lost or done twice"
        return again

    def kill_all_and_resume(self, script, saved_at, killed_at):
        """A preemption leaves a checkpoint, and the next two replicas die later. Returns a third, which finishes."""
        a, b = self.pair(script, {}, [(name, "step", "terminate", saved_at) for name in "ab"])
        assert [a.exit_code(), b.exit_code()] == [75, 75], self.logs()
        a, b = self.pair(script, {}, [(name, "step", "kill", killed_at) for name in "ab"])
        assert [a.exit_code(), b.exit_code()] == [-9, -9], self.logs()
        self.lighthouse.http.delete(f"/v1/jobs/{self.job}").raise_for_status()  # Or the dead would keep their seats.
        again = self.replica("c", script)
        assert again.exit_code() == 0, self.logs()
        assert steps(again)[0] < killed_at - 1, "no steps were done again"
        return again

    def assert_as_stock(self, script, *processes):
        """Bit for bit alike, and with the stock framework's weights, books and checkpoints. Returns the result."""
        first, *others = map(result, processes)
        for other in others:
            torch.testing.assert_close(other["weights"], first["weights"], atol=0, rtol=0)
        assert not any("replicas differ" in each.log() for each in processes), self.logs()
        assert not re.search("has changed during training|may lack what", self.logs()), self.logs()
        expected = self.stock(script)
        for each in (first, *others):
            assert_close(each, expected)
        assert files(self.output) == files(self.stock_output)
        return first


def files(directory):
    found = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return sorted(str(path) for path in found if path.parts[0] != "_lighthouse")
