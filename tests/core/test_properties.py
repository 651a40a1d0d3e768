"""The fast rules against recorded results and a naive second implementation, and how their cost grows."""

import json
import math
import random
import sys
from pathlib import Path

import msgspec
import pytest

from lighthouse.core.model.heal_plan import compute_quorum_results
from lighthouse.core.model.records import Ask, Quorum, StateId
from tests.core.story import Story

RECORDED = [json.loads(line) for line in (Path(__file__).parents[1] / "data/recovery_plans.jsonl").open()]


def view(result, group_rank):
    rank = result.ranks[group_rank]
    fields = ("replica_rank", "replica_world_size", "max_step", "max_replica_rank", "max_world_size", "heal")
    return {
        **{field: getattr(result, field) for field in fields},
        "recover_src_rank": rank.recover_src_rank,
        "recover_dst_ranks": rank.recover_dst_ranks,
        "store_owner": rank.store_address,
    }


def test_every_result_recorded_from_torchft():
    assert len(RECORDED) == 105
    for case in RECORDED:
        story, group_rank = Story(min_replicas=len(case["steps"])), case["group_rank"]
        for name, step in case["steps"].items():
            story.ask(name, step, group_size=group_rank + 1, init_sync=case["init_sync"], store_address=name)
        assert {name: view(result, group_rank) for name, result in story.results.items()} == case["expect"], case


def naive_plan(states, init_sync, group_rank):
    names, newest = sorted(states), max(states.values())
    holders = [name for name in names if states[name] == newest]
    sources = holders[:1] if init_sync and newest.step == 0 else holders
    healers = [name for name in names if name not in sources]
    source = {name: sources[(index + group_rank) % len(sources)] for index, name in enumerate(healers)}
    return {
        name: {
            "replica_rank": names.index(name),
            "replica_world_size": len(names),
            "max_step": newest.step,
            "max_replica_rank": holders.index(name) if name in holders else None,
            "max_world_size": len(holders),
            "heal": name in healers,
            "recover_src_rank": names.index(source[name]) if name in healers else None,
            "recover_dst_ranks": [names.index(healer) for healer in healers if source[healer] == name],
            "store_owner": holders[group_rank % len(holders)],
        }
        for name in names
    }


def test_plans_match_a_naive_planner():
    for seed in range(300):
        rng = random.Random(seed)
        pool = rng.sample([StateId(0, 0), StateId(5, 11), StateId(5, 30), StateId(6, 11)], rng.randint(1, 3))
        states = {f"{rng.choice('aZé_')}{number}": rng.choice(pool) for number in range(rng.randint(1, 12))}
        size, init_sync = rng.randint(1, 5), rng.random() < 0.5
        shared = {"group_size": size, "init_sync": init_sync}
        members = tuple(
            Ask(
                name, state, store_address=name, checkpoint_metadata=tuple(f"{name}/{g}" for g in range(size)), **shared
            )
            for name, state in sorted(states.items())
        )
        results = compute_quorum_results(Quorum(7, members, max(states.values())))
        for group_rank in range(size):
            seen = {name: view(result, group_rank) for name, result in results.items()}
            assert seen == naive_plan(states, init_sync, group_rank), seed
            for rank in (result.ranks[group_rank] for result in results.values() if result.heal):
                assert rank.recover_src_metadata == f"{members[rank.recover_src_rank].replica_id}/{group_rank}"


def naive_decision(last, live, asked, low, high, overdue):
    """The members of the next quorum, or None. `asked` is in order of arrival, and the others are working."""
    if set(last) & set(live) and not set(last) & set(asked):
        return None
    seated = sorted(asked, key=lambda name: name not in last)[:high]
    if last and set(last) <= set(asked):
        return sorted(seated)
    awaited = [name for name in live if name not in asked and name in last]
    for name in live:
        if name not in asked and name not in last and len(asked) + len(awaited) < high:
            awaited.append(name)
    if len(seated) >= low and len(seated) > len(awaited) and (overdue or not awaited):
        return sorted(seated)
    return None


def test_decisions_match_a_naive_rule():
    outcomes = set()
    for seed in range(500):
        rng = random.Random(seed)
        low = rng.randint(1, 3)
        high, names = rng.choice([low, low + 1, low + 2, 99]), list("abcdefg")
        story = Story(min_replicas=low, max_replicas=high, join_timeout_s=2)
        last = rng.sample(names, rng.randint(low, min(high, 5))) if rng.random() < 0.8 else []
        if last:
            story.gather(" ".join(last), 0)
        live = [name for name in names if rng.random() < 0.7]
        story.leave(" ".join(name for name in last if name not in live))
        story.keep_beating(" ".join(live), 0, working=True)
        story.results.clear()
        asked, expected = [], None
        for name in rng.sample(live, rng.randint(0, len(live))):
            asked.append(name)
            story.wait(0.002)
            story.ask(name, 0)
            if expected := naive_decision(last, live, asked, low, high, overdue=False):
                break
            assert not story.results, seed
        else:
            story.wait(2)
            expected = naive_decision(last, live, asked, low, high, overdue=True)
        assert (sorted(story.results) or None) == expected, seed
        outcomes.add((expected is None, bool(last), len(asked) > high))
    assert len(outcomes) >= 6


def crowd(size):
    return " ".join(f"replica-{number:05}" for number in range(size))


def test_a_reply_does_not_grow_with_the_job():
    def reply_bytes(size):
        story = Story(min_replicas=size)
        story.ask(crowd(size), 5)
        story.wait(0.1)
        return len(msgspec.json.encode([story.results["replica-00007"], story.signal]))

    assert reply_bytes(999) == reply_bytes(100)


def lines_run(work):
    """Counts lines rather than time. Each turn of a loop or a comprehension counts."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: trace if "/lighthouse/core/" in frame.f_code.co_filename else None)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def steady_round(story, names):
    story.ask(" ".join(names), 6)


def round_after_a_death(story, names):
    story.leave(names[0])
    story.ask(" ".join(names[1:]), 6, commit_failures=1)


def round_that_doubles_the_job(story, names):
    for name in names:
        story.ask(f"new-{name}", 0)
        story.waits(f"new-{name}")
    story.ask(" ".join(names), 6)


def round_with_as_many_spares(story, names):
    story.configure(max_replicas=len(names))
    round_that_doubles_the_job(story, names)


def round_after_each_was_preempted(story, names):
    for name in names:
        story.preempt(name)
    story.ask(" ".join(names), 6)


@pytest.mark.parametrize(
    "play",
    [
        steady_round,
        round_after_a_death,
        round_that_doubles_the_job,
        round_with_as_many_spares,
        round_after_each_was_preempted,
    ],
)
def test_the_work_of_a_round_grows_no_faster_than_n_log_n(play):
    def work(size):
        story, names = Story(), crowd(size).split()
        story.beat(" ".join(names), 5)
        story.ask(" ".join(names), 5)
        story.wait(0.1)
        count = lines_run(lambda: (play(story, names), story.wait(0.1)))
        assert story.results[names[-1]].max_step == 6
        return count / (size * math.log(size))

    assert work(1000) <= work(125)
