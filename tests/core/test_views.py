"""Looking at a job leaves it as it was."""

import copy
import inspect

from lighthouse.core.model.settings import JobSettings
from lighthouse.core.views import reasons, signals, status, torchft
from lighthouse_client import messages
from tests.core.story import Story

VIEWS = {
    reasons.for_job: lambda job, now_ms: (job,),
    signals.heartbeat_interval_ms: lambda job, now_ms: (job,),
    signals.for_job: lambda job, now_ms: (job,),
    signals.for_replica: lambda job, now_ms: (job, now_ms, "a", signals.for_job(job)),
    status.settings: lambda job, now_ms: (job,),
    status.summary: lambda job, now_ms: (job, now_ms),
    status.status: lambda job, now_ms: (job, now_ms, 100),
    status.events: lambda job, now_ms: (job, 0, 100),
    status.steps: lambda job, now_ms: (job,),
    torchft.listed_steps: lambda job, now_ms: (job.quorum,),
    torchft.latest_request: lambda job, now_ms: (job, "a"),
}


def look(story):
    def snapshot():
        fields = {name: value for name, value in vars(story.job).items() if name not in ("plans", "_on_change")}
        return copy.deepcopy((fields, vars(story.schedule)))

    # As an instance sees the job between a sync and its next sweep: every deadline has passed, and none is applied.
    story.job.synced_ms = now_ms = story.now_ms + 100_000
    before = snapshot()
    for view, arguments in VIEWS.items():
        view(*arguments(story.job, now_ms))
        assert snapshot() == before, view
    reasons.CallerReasons().explain(story.job, now_ms, "a")
    assert snapshot() == before


def test_no_view_changes_a_job():
    public = {
        function
        for module in (reasons, signals, status, torchft)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__ and not name.startswith("_")
    }
    assert public == VIEWS.keys()

    story = Story(max_replicas=3)
    story.gather("a b c", 0)
    look(story)
    story.ask("spare", 0)
    story.ask("a b", 5)
    story.preempt("c", deadline_s=1)
    look(story)
    story.leave("c")
    look(story)
    story.reset()
    story.gather("a b spare", 0)
    look(story)


def test_the_client_names_the_same_settings_as_the_service():
    assert messages.JobSettings.__annotations__.keys() == JobSettings.model_fields.keys()
