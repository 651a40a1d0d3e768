"""What hooks change in the objects that make the training batches, as a curriculum does."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.script.places import Places, name_of
from lighthouse_client.integrations._shared.script.values.marks import changed
from lighthouse_client.training.state.tree import Path

_INNER = {
    *("dataset", "datasets", "transform", "transforms", "sampler", "batch_sampler"),
    *("collate_fn", "data_collator", "tokenizer", "processor"),
}
_DEPTH, _WIDTH = 6, 100


class Feeding:
    """Make it before the places are watched, since it adds to them. `others` serve evaluations, and go by name."""

    def __init__(self, places: Places, loader: DataLoader[Any], others: Mapping[str, Any]) -> None:
        self._places, self._names = places, places.add_parts(dict(_parts("the loader", loader)))
        for name, each in others.items():
            places.add_parts(dict(_parts(name, each)))
        self._marks: dict[Path, list[Any]] = {}
        self._next_step, self._has_warned = -1, False

    def begin_step(self, step: int, *, is_within_epoch: bool) -> None:
        """The plain loop, its workers and the job each load another number of batches ahead."""
        if self._has_warned or not self._names:
            return
        values = {(name, key): each for name in self._names for key, each in self._places.owners[name].items()}
        before, self._marks = self._marks, self._places.reader.marks(values)
        follows, self._next_step = step == self._next_step, step + 1  # Otherwise a heal has changed them.
        for path in changed(before, self._marks)[:1] if follows and is_within_epoch else ():
            self._has_warned = True
            logger.warning(
                "a hook changes %s within an epoch. Batches are loaded ahead, so it may reach other ones than in one "
                "process. Change it between epochs",
                name_of(path),
            )


def _parts(name: str, thing: Any, depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, list | tuple):
        inner = dict(enumerate(thing)) if len(thing) <= _WIDTH else {}
    else:
        thing = getattr(thing, "__self__", thing)  # A collator may be a method.
        inner = {key: each for key, each in getattr(thing, "__dict__", {}).items() if key in _INNER}
        yield name, thing
    for key, each in inner.items() if depth else ():
        yield from _parts(f"{name}.{key}", each, depth - 1)
