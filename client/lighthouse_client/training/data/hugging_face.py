"""What a streaming dataset of Hugging Face's needs, if it is to give the rows of `for row in dataset`."""

import copy
from collections.abc import Callable
from typing import Any

# The stages of a Hugging Face dataset that give the same rows shard by shard as for the whole, and on what condition.
# Any other, such as `skip`, `take`, `interleave_datasets` or one that is new, makes the dataset one shard.
_SHARDABLE_STAGES: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(
        (
            "ExamplesIterable",
            "ArrowExamplesIterable",
            "SelectColumnsIterable",
            "FormattedExamplesIterable",
            "VerticallyConcatenatedMultiSourcesExamplesIterable",
            "InterleavedShardsExamplesIterable",
            "BufferShuffledExamplesIterable",
        ),
        lambda stage: True,
    ),
    "RebatchedArrowExamplesIterable": lambda stage: not stage.drop_last_batch,
    # A function of a batch may pack or pad rows together, and indices would start again in each shard.
    **dict.fromkeys(
        ("MappedExamplesIterable", "FilteredExamplesIterable"), lambda stage: not (stage.batched or stage.with_indices)
    ),
}


def is_shardable(dataset: Any) -> bool:
    pipeline = getattr(dataset, "_ex_iterable", None)
    return _is_shardable(pipeline) and not getattr(dataset, "_starting_state_dict", None)


def may_be_told_epoch(dataset: Any) -> bool:
    return not _cuts_a_shuffle(getattr(dataset, "_ex_iterable", None))


def is_streaming_dataset(dataset: Any) -> bool:
    return hasattr(dataset, "_ex_iterable")


def _inputs(stage: Any) -> list[Any]:
    return [stage.ex_iterable] if hasattr(stage, "ex_iterable") else list(getattr(stage, "ex_iterables", ()))


def _is_shardable(stage: Any) -> bool:
    condition = _SHARDABLE_STAGES.get(type(stage).__name__)
    return condition is not None and condition(stage) and all(map(_is_shardable, _inputs(stage)))


def _cuts_a_shuffle(stage: Any, *, is_cut: bool = False) -> bool:
    """After `shuffle().skip(n)`, `set_epoch` would change which rows are skipped, and let held-out ones in."""
    if is_cut and hasattr(stage, "shift_rngs"):
        return True
    is_cut = is_cut or type(stage).__name__ in ("SkipExamplesIterable", "TakeExamplesIterable")
    return any(_cuts_a_shuffle(each, is_cut=is_cut) for each in _inputs(stage))


def unshared(dataset: Any) -> Any:
    """A Hugging Face dataset keeps its epoch in memory that all workers share, and its position in stages that the
    datasets made from it share. This copy has its own of both.
    """

    def copied(stage: Any) -> Any:
        stage = copy.copy(stage)
        if hasattr(stage, "ex_iterable"):
            stage.ex_iterable = copied(stage.ex_iterable)
        elif hasattr(stage, "ex_iterables"):
            stage.ex_iterables = list(map(copied, stage.ex_iterables))
        return stage

    own = object.__new__(type(dataset))  # `copy.copy` would give it the very `__dict__` of the original.
    vars(own).update(vars(dataset), _epoch=dataset.epoch, _ex_iterable=copied(dataset._ex_iterable))
    return own
