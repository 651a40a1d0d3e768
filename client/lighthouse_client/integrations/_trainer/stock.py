"""What the integration needs of transformers and TRL beyond their documented methods, and the releases that have it."""

from typing import Any

import transformers
from packaging.version import Version

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._shared import logger

OLDEST, NEWEST = (5, 17), (5, 27)
RELEASE = Version(transformers.__version__).release[:2]
UPDATES_AFTER_SHORT_STEPS = RELEASE >= (5, 27)
"""Earlier ones do not, if the data ends sooner than its length has said or has none."""

# Trainer's methods that are wrapped.
TRAINING_LOOP = "_inner_training_loop"
RUN_EPOCH = "_run_epoch"
FINALIZE = "_finalize_training"
SAVE_CHECKPOINT = "_save_checkpoint"
SAVE_WEIGHTS = "_save"
TRACK_TOKENS = "_track_num_input_tokens"
# It is called for a newcomer that catches up.
CLIP = "_clip_grad_norm"
_METHODS = (TRAINING_LOOP, RUN_EPOCH, FINALIZE, SAVE_CHECKPOINT, SAVE_WEIGHTS, TRACK_TOKENS, CLIP)

# Trainer's counters, which heal. The first is a tensor, and older releases lack some of the others.
LOSS = "_tr_loss"
COUNTERS = (
    *("current_flos", "_total_loss_scalar", "_globalstep_last_logged"),
    *("_initial_global_step", "_initial_num_input_tokens_seen"),
)

# TRL's: lists of numbers by mode and name, the tokens so far, and what its online trainers generate for a step.
TRL_METRICS = ("_metrics", "_stored_metrics")
TRL_TOKENS = "_total_train_tokens"
TRL_GENERATIONS = "_buffered_inputs"

# Those of sentence-transformers: a method that adds the parts of a loss to the sums in this attribute, by mode.
TRACK_LOSSES, TRACKED_LOSSES = "track_loss_components", "accum_loss_components"


def check_release() -> None:
    release, tested = Version(transformers.__version__).release[:2], "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
    missing = [name for name in _METHODS if not hasattr(transformers.Trainer, name)]
    if release < OLDEST or missing:
        why = f"its Trainer has no {missing[0]}" if missing else "it is too old"
        raise ConfigurationError(f"transformers {transformers.__version__} cannot be used, since {why}: use {tested}")
    if release > NEWEST:
        logger.warning("this client is tested with transformers %s, and tries %s", tested, transformers.__version__)


class replaced:
    """A method that is set on the object comes before those of all its classes, however the script has ordered them."""

    def __init__(self, owner: Any, values: dict[str, Any]) -> None:
        self._places: list[tuple[dict[str, Any], str, Any]] = []
        self.also(owner, values)

    def also(self, owner: Any, values: dict[str, Any]) -> "replaced":
        self._places += [(vars(owner), *each) for each in values.items()]
        return self

    def __enter__(self) -> None:
        self._before = [fields.get(name, self) for fields, name, _ in self._places]
        for fields, name, value in self._places:
            fields[name] = value

    def __exit__(self, *error: object) -> None:
        for (fields, name, _), before in zip(self._places, self._before, strict=True):
            fields[name] = before
            if before is self:
                del fields[name]
