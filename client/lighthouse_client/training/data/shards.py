"""A stream's shards, whatever form the script gave them in, and reading one of them by sample number."""

import contextlib
import glob
import hashlib
import io
import itertools
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training.data.deal import Bookmark
from lighthouse_client.training.data.files import Samples, check_readable, read_file
from lighthouse_client.training.data.shuffle import shuffled

Read = Callable[[Any], Iterable[Any]]


class Shards:
    """`seed` is None for no shuffling. Samples are shuffled within blocks of `block`."""

    def __init__(self, shards: Any, read: Read | None, seed: int | None, block: int) -> None:
        self._seed, self._block = seed, block
        self._read = read
        if hasattr(shards, "num_shards") and callable(getattr(shards, "shard", None)):  # From Hugging Face.
            self._dataset, self._items = shards, list(range(shards.num_shards))
        else:
            self._dataset, self._items = None, _listed(shards, read)
        if not self._items:
            raise ConfigurationError("the stream has no shards")

    def __len__(self) -> int:
        return len(self._items)

    def description(self) -> dict[str, Any]:
        """All that gives a position its meaning. The files' common folder is left out, so that they can be moved."""
        names = [str(item).partition("?")[0] for item in self._items if _is_path(item)]  # Less a URL's signature.
        folder = os.path.commonprefix(names).rpartition("/")[0]  # noqa: RUF071  They may be URLs.
        listing = "\0".join(name.removeprefix(folder).lstrip("/") for name in names)
        digest = hashlib.sha256(os.fsencode(listing)).hexdigest()[:16]
        return {"shards": len(self), "names": digest, "seed": self._seed, "shuffle_block": self._block}

    def samples(self, epoch: int, place: int, bookmark: Bookmark) -> Iterator[tuple[Bookmark, Any]]:
        """The shard at this place in the epoch's order, from the bookmark on. Each sample comes with its own."""
        number = place if self._seed is None else shuffled(place, place + 1, len(self), self._seed, epoch)[0]
        with contextlib.closing(self._open(number, epoch, bookmark.offset)) as source:
            index = bookmark.sample
            while block := list(itertools.islice(source, self._block)):
                if offset := block[0][0]:  # Always 0 where the source cannot seek.
                    bookmark = Bookmark(index, offset)
                if self._seed is not None and len(block) > 1:
                    block_seed = (self._seed << 128) + (number << 64) + index
                    block = [block[each] for each in shuffled(0, len(block), len(block), block_seed, epoch)]
                yield from ((bookmark, sample) for _, sample in block)
                index += len(block)

    def _open(self, number: int, epoch: int, offset: int) -> Samples:
        shard: Any = self._items[number]
        if self._dataset is not None:
            shard = self._dataset.shard(len(self), number) if len(self) > 1 else self._dataset
        if self._read is not None:
            shard = self._read(shard)
        elif _is_path(shard):
            return read_file(Path(shard), offset)
        if isinstance(shard, io.BufferedIOBase) and shard.seekable():
            return _seekable_lines(shard, offset)
        if hasattr(shard, "set_epoch"):
            shard.set_epoch(epoch)
        return _from_the_start(shard)


class Window:
    """An open shard and its latest samples, so that going back a few steps never means reading it from the start."""

    def __init__(self, samples: Iterator[tuple[Bookmark, Any]], first: int) -> None:
        self.recent: deque[tuple[Bookmark, Any]] = deque()
        self.stop = first
        """The number of the next sample to be read."""
        self._samples = samples

    @property
    def start(self) -> int:
        return self.stop - len(self.recent)

    def read_one(self, keep: int) -> bool:
        """False at the end of the shard."""
        if (entry := next(self._samples, None)) is None:
            return False
        self.recent.append(entry)
        self.stop += 1
        while len(self.recent) > keep:
            self.recent.popleft()
        return True


def _is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def _listed(shards: Any, read: Read | None) -> list[Any]:
    if _is_path(shards):
        items = _matching(os.path.expanduser(shards))
    elif isinstance(shards, Mapping):
        raise ConfigurationError(f"shards is a dict: pick one of its splits, {list(shards)[:5]}")
    elif isinstance(shards, Iterator | Set):
        raise ConfigurationError(
            f"a {type(shards).__name__} does not give every replica the same things in the same order: "
            "pass a sorted list of shards, or a dataset that can be iterated over again"
        )
    else:
        items = list(shards) if isinstance(shards, Sequence) else [shards]
    for item in items if read is None else ():
        if _is_path(item) and "://" not in str(item):
            check_readable(Path(item))
        elif _is_path(item) or not isinstance(item, Iterable) or isinstance(item, Mapping | Iterator | Set):
            raise ConfigurationError(
                f"a shard must be a local file or a dataset that can be iterated over again, not {item!r:.80}: "
                "pass read=, a function from a shard to its samples"
            )
    return items


def _matching(pattern: str) -> list[str]:
    """The files that a name, a folder, a glob or a range such as `train-{000..127}.tar` stands for."""
    if found := re.search(r"\{(\d+)\.\.(\d+)\}", pattern):
        numbers = (str(number).zfill(len(found[1])) for number in range(int(found[1]), int(found[2]) + 1))
        return [path for number in numbers for path in _matching(pattern.replace(found[0], number, 1))]
    if "://" in pattern or os.path.isfile(pattern):
        return [pattern]
    paths = glob.glob(os.path.join(glob.escape(pattern), "*") if os.path.isdir(pattern) else pattern, recursive=True)
    if not (files := sorted(filter(os.path.isfile, paths))):
        raise ConfigurationError(f"no file matches {pattern!r}")
    return files


def _seekable_lines(file: io.BufferedIOBase, offset: int) -> Samples:
    with file:
        if offset:  # Otherwise it stays where `read` left it, which may be past a header.
            file.seek(offset)
        offset = file.tell()
        for line in file:
            yield offset, line
            offset = file.tell()


def _from_the_start(shard: Iterable[Any]) -> Samples:
    with shard if isinstance(shard, io.IOBase) else contextlib.nullcontext():
        yield from ((0, sample) for sample in shard)
