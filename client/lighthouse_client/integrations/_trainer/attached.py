"""What a trainer has for as long as it lives: `train()` runs as a replica, and only the writer saves."""

import functools
from collections.abc import Mapping
from typing import Any

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._shared.arguments import folder_of_job
from lighthouse_client.integrations._shared.logs.files import FILES
from lighthouse_client.integrations._trainer import stock
from lighthouse_client.integrations._trainer.arguments import refuse_what_cannot_work
from lighthouse_client.integrations._trainer.run import Run
from lighthouse_client.integrations._trainer.writing import last_whole_checkpoint


class Attached:
    """It sets methods on the trainer itself, so that they come before those of any subclass."""

    arguments: Mapping[str, Any] = {}

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._run: Run | None = None
        self._wants_the_latest = False
        wrappers = {
            "train": self._train,
            stock.TRAINING_LOOP: self._loop,
            "save_model": self._on_writer,
            "is_world_process_zero": self._on_writer,
            "is_local_process_zero": self._on_writer,
        }
        for name, wrapper in wrappers.items():
            method = getattr(trainer, name)
            setattr(trainer, name, functools.update_wrapper(functools.partial(wrapper, method), method))

    def _on_writer(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        """Before it has joined the job, every replica takes itself for the writer."""
        job = self._run.job if self._run else None
        return (job is None or job.is_writer) and method(*arguments, **keywords)

    def _train(self, train: Any, *arguments: Any, **keywords: Any) -> Any:
        self._wants_the_latest = (arguments[0] if arguments else keywords.get("resume_from_checkpoint")) is True
        if self._wants_the_latest:
            latest = last_whole_checkpoint(self._trainer.args.output_dir)
            if arguments:
                arguments = (latest, *arguments[1:])
            else:
                keywords["resume_from_checkpoint"] = latest
        return train(*arguments, **keywords)

    def _loop(self, loop: Any, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("trial") is not None:
            raise ConfigurationError("replicas would each pick other trials: run each trial as a job of its own")
        refuse_what_cannot_work(self._trainer)
        goes_back = keywords.get("resume_from_checkpoint") is not None and not self._wants_the_latest
        self._run = Run(self._trainer, self.arguments, goes_back=goes_back)
        return self._run.train(functools.partial(loop, *arguments, **keywords))


def attach(trainer: Any, arguments: Mapping[str, Any]) -> None:
    if "_lighthouse" not in vars(trainer):
        stock.check_release()
        trainer._lighthouse = Attached(trainer)
    attached: Attached = trainer._lighthouse
    attached.arguments = arguments
    FILES.expect(folder_of_job(arguments, trainer.args.output_dir))
