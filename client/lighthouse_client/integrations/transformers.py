"""Hugging Face's `Trainer` as a replica. It needs the `transformers` extra."""

import functools
from collections.abc import Mapping
from typing import Any

from transformers import Trainer

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._shared import check_arguments
from lighthouse_client.integrations._trainer.arguments import refuse_what_cannot_work
from lighthouse_client.integrations._trainer.attached import Attached, attach

__all__ = ["LighthouseMixin", "LighthouseTrainer"]


class LighthouseMixin:
    """Makes a replica of a trainer that is built on `Trainer`. It must come first among the bases.

        class FaultTolerantSFTTrainer(LighthouseMixin, SFTTrainer):
            pass

    `lighthouse` holds `global_batch_size`, `per_replica_state` and the arguments of `Replica`.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        order = cls.__mro__
        if Trainer in order[: order.index(LighthouseMixin)]:
            raise ConfigurationError(f"LighthouseMixin must come before the trainer among the bases of {cls.__name__}")

    def __init__(self, *arguments: Any, lighthouse: Mapping[str, Any] | None = None, **keywords: Any) -> None:
        check_arguments(lighthouse := {} if lighthouse is None else lighthouse)
        super().__init__(*arguments, **keywords)
        attach(self, lighthouse)
        refuse_what_cannot_work(self)


class LighthouseTrainer(LighthouseMixin, Trainer):
    """In place of `transformers.Trainer`. `lighthouse` is as for `LighthouseMixin`."""


def take_over(given: dict[str, Any]) -> None:
    """For `lighthouse-run --auto`: every trainer that is made from now on is a replica."""
    make = Trainer.__init__

    @functools.wraps(make)
    def make_replica(self: Trainer, *arguments: Any, **keywords: Any) -> None:
        make(self, *arguments, **keywords)
        attach(self, {**Attached.arguments, **given})

    Trainer.__init__ = make_replica
