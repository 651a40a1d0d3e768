"""Incidents, saves and the script's step, as operators see them."""

import pytest
from pydantic import ValidationError

from lighthouse.core.model.calls import Heartbeat
from tests.core.story import Story


def incident(number, kind="bad_batch", detail=""):
    return {"number": number, "kind": kind, "step": 40 + number, "detail": detail}


def test_an_incident_is_recorded_once_however_often_and_wherever_it_is_repeated():
    story = Story()
    story.beat("a", 1, incarnation="1", incidents=[incident(1, detail="loss is nan")])
    story.reload()
    story.beat("a", 1, incarnation="1", incidents=[incident(3), incident(1), incident(2, "save_failed", "disk full")])
    story.leave("a", incarnation="1", incidents=[incident(3), incident(4, "drift")])
    story.beat("a", 1, incarnation="2", incidents=[incident(1)])  # A new process counts from 1 again.
    story.beat("b", 1, incidents=[incident(1)])

    assert [(event.replica_id, event.step) for event in story.events("bad_batch")] == [
        ("a", 41),
        ("a", 43),
        ("a", 41),
        ("b", 41),
    ]
    assert [event.detail for event in story.events("save_failed")] == ["a could not save at step 42: disk full"]
    assert [story.total(f"incidents:{kind}") for kind in ("bad_batch", "save_failed", "drift")] == [4, 1, 1]
    named = {kind: last.replica_id for kind, last in story.status.last_incidents.items()}
    assert named == {"bad_batch": "b", "save_failed": "a", "drift": "a"}


def test_a_long_detail_with_control_characters_does_not_cost_the_heartbeat():
    story = Story()
    story.beat("a", 1, incidents=[incident(1, detail="two\nlines\x1b[0m" + "x" * 10_000)])
    detail = story.events("bad_batch")[0].detail
    assert detail.isprintable() and "two lines" in detail and len(detail) < 550


@pytest.mark.parametrize("incidents", [[incident(0)], [incident(1, "other")], [incident(1)] * 17])
def test_incidents_are_bounded(incidents):
    with pytest.raises(ValidationError, match="incidents"):
        Heartbeat(replica_id="a", step=0, incidents=incidents)


def test_the_newest_save_outlives_its_writer_but_not_a_reset():
    story = Story()
    story.beat("a b", 100)
    assert story.status.saved is None
    story.keep_beating("b", 100)
    story.beat("b", 100, saved={"step": 50, "age_s": 60})
    story.leave("a", saved={"step": 100, "age_s": 2})
    story.wait(700)
    story.reload()
    assert "a" not in story.job.replicas
    assert (story.status.saved.step, story.status.saved.age_s) == (100, 702)

    story.beat("b", 100, saved={"step": 80, "age_s": 1})  # A lower step, as after lost progress.
    assert story.status.saved.step == 80
    story.reset()
    story.beat("b", 100, saved={"step": 80, "age_s": 1})
    assert story.status.saved is None
    story.wait(5)
    story.beat("c", 10, saved={"step": 10, "age_s": 1})
    assert story.status.saved.step == 10


def test_the_scripts_step_is_shown_where_the_step_counts_syncs():
    story = Story()
    first = story.gather("a", 0)
    story.beat("a", 15, committed_quorum_id=first, script_step=47)
    story.ask("b", 0, script_step=0)
    story.ask("a", 15, committed_quorum_id=first)
    assert (story.status.max_step, story.status.script_step) == (15, 47)
    assert {each.replica_id: each.script_step for each in story.status.replicas} == {"a": 47, "b": None}
    assert story.events("heal")[0].detail == "healing to step 47 (sync 15): b from a"
    story.leave("a", step=15, committed_quorum_id=first, script_step=48)
    assert story.events("left")[0].detail == "a left at step 48 (sync 15)"


def test_an_observer_leaves_at_its_own_step_which_is_no_progress_of_the_job():
    story = Story()
    story.beat("a b", 30, observer=True)
    story.leave("a")
    story.leave("b", step=33, script_step=33)
    assert [event.detail for event in story.events("left")] == ["a left at step 30", "b left at step 33"]
    assert (story.status.max_step, story.status.script_step) == (0, None)
