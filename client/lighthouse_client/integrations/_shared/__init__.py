"""What the integrations share. job.py opens with how a framework's loop stands on it."""

from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.arguments import batches_per_step, check_arguments, refuse_if_any
from lighthouse_client.integrations._shared.batches import (
    Pass,
    draw_as_if_read,
    draw_seeds,
    note_workers_stopped,
    seeds_drawn,
)
from lighthouse_client.integrations._shared.job import Job, Moved, Start
from lighthouse_client.integrations._shared.work import MeanLoss, Work

__all__ = [
    "Job",
    "MeanLoss",
    "Moved",
    "Pass",
    "Start",
    "Work",
    "batches_per_step",
    "check_arguments",
    "draw_as_if_read",
    "draw_seeds",
    "logger",
    "note_workers_stopped",
    "refuse_if_any",
    "seeds_drawn",
]
