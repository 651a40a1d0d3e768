"""What a trainer writes down about each step, so that a run can be judged from outside.

`JournaledReplica` stands in for `Replica`, so any script can be watched without a change.
"""

import json
import os
import runpy
import sys
import time
import zlib
from pathlib import Path

import torch

from lighthouse_client import training


def write(kind, **fields):
    """One line in one call, which a kill cannot cut. The clock is the same in every process."""
    line = json.dumps({"kind": kind, "at": time.monotonic(), **fields}) + "\n"
    descriptor = os.open(os.environ["JOURNAL"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(descriptor, line.encode())
    os.close(descriptor)


def digest(*trees):
    """Of every bit in nested dicts and lists. It shares no code with the product's own digest."""
    total = 0
    for tree in trees:
        if isinstance(tree, torch.Tensor):
            shard = tree.to_local() if hasattr(tree, "to_local") else tree
            data = shard.detach().cpu().flatten().view(torch.uint8).numpy()
        elif isinstance(tree, dict):
            data = b"%d" % digest(*(tree[key] for key in sorted(tree, key=str)))
        elif isinstance(tree, list | tuple):
            data = b"%d" % digest(*tree)
        else:
            data = repr(tree).encode()
        total = zlib.crc32(data, total)
    return total


class JournaledReplica(training.Replica):
    def steps(self, total=None):
        for step in super().steps(total):
            before = self._membership.lineage.state_id
            place = {"quorum": self.quorum_id, "rank": self.rank, "size": self.world_size}
            data = {"epoch": self._sampler.epoch, "samples": self._sampler.indices()} if self._sampler else {}
            write("begin", step=step, state=before, **place, **data)
            yield step
            if self.step > step:
                write("commit", parent=before, **place, **self._standing())
        write("end", reason=self.stop_reason, model=digest(self._state.model.state_dict()), **self._standing())

    def _standing(self):
        tree = self._state.capture()
        if outer := tree["parts"].get("outer_loop"):  # Between syncs, only this much is shared.
            shared = digest(outer["global"], outer["outer_optimizer"])
        else:
            shared = digest(tree["model"], tree["optimizer"], tree["state"])
        membership = self._membership
        return {
            "step": self.step,
            "state": membership.lineage.state_id,
            "shard": membership.ranks.rank,
            "digest": shared,
        }


def run_script(path, *arguments):
    """Run a training script as `python PATH ARGUMENTS` would, with a journal."""
    training.Replica = JournaledReplica
    sys.argv = [str(path), *map(str, arguments)]
    sys.path.insert(0, str(Path(path).parent))
    runpy.run_path(str(path), run_name="__main__")
