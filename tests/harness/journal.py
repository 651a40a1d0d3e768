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
from lighthouse_client.protocol.actions import Exchange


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
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self._dealt, exchange = {}, self._driver._calls[Exchange]

        def offer(action):
            """A salvaged step is committed by other members than it was dealt to, so each says what it puts in."""
            if self._context.source is not None:
                group, parent = self._driver.seating.group, self._context.position.state_id
                place = {"quorum": self._driver.seating.quorum.quorum_id, "rank": group.rank, "size": group.size}
                write("offer", state=parent, **place, **(self._dealt if action.vote.present else {}))
            return exchange(action)

        self._driver._calls[Exchange] = offer

    def steps(self, total=None):
        for step in super().steps(total):
            before, source = self._context.position.state_id, self._context.source
            place = {"quorum": self.quorum_id, "rank": self.rank, "size": self.world_size}
            self._dealt = {"epoch": source.epoch, "samples": source.indices()} if hasattr(source, "indices") else {}
            write("begin", step=step, state=before, **place, **self._dealt)
            yield step
            if self.step > step:
                write("commit", parent=before, **place, **self._standing())
        write("end", reason=self.stop_reason, model=digest(self._context.state.model.state_dict()), **self._standing())

    def _standing(self):
        context = self._context
        tree = context.state.capture()
        if outer := tree["parts"].get("outer_loop"):  # Between syncs, only this much is shared.
            shared = digest(outer["global"], outer["outer_optimizer"])
        else:
            shared = digest(tree["model"], tree["optimizer"], tree["state"])
        return {"step": self.step, "state": context.position.state_id, "shard": context.ranks.rank, "digest": shared}


def run_script(path, *arguments):
    """Run a training script as `python PATH ARGUMENTS` would, with a journal."""
    training.Replica = JournaledReplica
    sys.argv = [str(path), *map(str, arguments)]
    sys.path.insert(0, str(Path(path).parent))
    runpy.run_path(str(path), run_name="__main__")
