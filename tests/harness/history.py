"""Judging a run by its journals."""

from collections import Counter, defaultdict
from itertools import pairwise
from statistics import median


def check_no_divergence(records):
    """Whoever holds a state holds the same bits."""
    digests = defaultdict(set)
    for record in records:
        if "digest" in record and record["state"][1]:
            digests[(*record["state"], record["shard"])].add(record["digest"])
    assert digests, "nothing was committed"
    diverged = sorted(state for state, found in digests.items() if len(found) > 1)
    assert not diverged, f"replicas differ at (quorum, step, shard) {diverged[:5]}"


def winning_history(records):
    """The commits that the newest state descends from, oldest first. Under DiLoCo those are the syncs."""
    kind = "sync" if any(record["kind"] == "sync" for record in records) else "commit"
    commits = {tuple(record["state"]): record for record in records if record["kind"] == kind}
    history, state = [], max(commits)
    while state[1]:
        history.append(commits[state])
        state = tuple(commits[state]["parent"])
    return history[::-1]


def samples_by_step(records):
    """Each step's epoch and samples, in the winning history. A member that never saw the commit had its part too.

    Under DiLoCo, each member's local steps come one by one, with the sync that has them.
    """
    shares = defaultdict(dict)
    for record in records:
        if record["kind"] == "offer":
            shares[record["quorum"], *record["state"]][record["rank"]] = record
    for commit in winning_history(records):
        members = shares[commit["state"][0], *commit["parent"]].values()
        assert {share["size"] for share in members} == {len(members)}, f"step {commit['step']} lacks a member"
        if commit["kind"] == "sync":
            yield from ((step["epoch"], step["samples"]) for share in members for step in share["steps"])
            continue
        dealt = [share for share in members if "samples" in share]
        (epoch,) = {share["epoch"] for share in dealt}
        yield epoch, [sample for share in dealt for sample in share["samples"]]


def samples_by_epoch(records):
    epochs = defaultdict(list)
    for epoch, samples in samples_by_step(records):
        epochs[epoch] += samples
    return dict(sorted(epochs.items()))


def check_each_sample_once(records, size):
    """Returns the number of whole epochs. The last may have gaps, and under DiLoCo the one before it too."""
    epochs = samples_by_epoch(records)
    unfinished = 1 + any(record["kind"] == "sync" for record in records)
    assert list(epochs) == list(range(len(epochs))), f"the epochs came as {list(epochs)}"
    for epoch, samples in epochs.items():
        repeated = [sample for sample, count in Counter(samples).items() if count > 1]
        assert not repeated, f"epoch {epoch} repeats samples {repeated[:5]}"
        missed = set(range(size)) - set(samples)
        assert not missed or epoch >= len(epochs) - unfinished, f"epoch {epoch} misses samples {sorted(missed)[:5]}"
    return sum(len(samples) == size for samples in epochs.values())


def redone_steps(records):
    """How often one process began a step and did not commit it."""
    kinds = [record["kind"] for record in records if record["kind"] in ("begin", "commit")]
    return sum(pair == ("begin", "begin") for pair in pairwise(kinds))


def stall_s(records, since):
    """One process's longest gap between commits that ends after `since`, less its normal step before then."""
    times = [record["at"] for record in records if record["kind"] == "commit"]
    normal_s = median(end - start for start, end in pairwise(times) if end <= since)
    return max(end - start for start, end in pairwise(times) if end > since) - normal_s
