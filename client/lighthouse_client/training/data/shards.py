"""A stream's shards, whatever form the script gave them in, and opening one of them at a bookmark."""

import contextlib
import copy
import functools
import glob
import hashlib
import io
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import PurePath
from typing import Any, NoReturn

from braceexpand import braceexpand

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training.data.deal import Bookmark
from lighthouse_client.training.data.files import Runs, check_readable, format_of, read_file, read_raw_lines
from lighthouse_client.training.data.shuffle import shuffled

Read = Callable[[Any], Iterable[Any]]

_PLACES_AT_ONCE = 4096  # Shuffling has a high cost for each call, and a low one for each place.

# What people, Spark and desktops put beside data.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(txt|md|rst))?|_success|_temporary|_(common_)?metadata|_(started|committed)_\d+"
    r"|__macosx|__pycache__|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)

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


class Window:
    """An open shard and its latest samples, so that going back a few steps never means reading it from the start."""

    def __init__(self, name: str, runs: Runs, first: int, block: int) -> None:
        self.samples: list[Any] = []
        self.start = self.stop = first
        """The numbers of the first of `samples`, and of the next to be read."""
        self._offsets: list[int] = []
        self._name, self._runs, self._block = name, runs, block

    def read(self, keep_from: int) -> bool:
        """Add the next few samples, and forget those before `keep_from`. False at the end of the shard."""
        try:
            if (run := next(self._runs, None)) is None:
                return False
        except Exception as error:
            if not isinstance(error, ConfigurationError):
                error.add_note(f"ElasticStream was reading {self._name}")
            raise
        # Forgetting moves the whole list, so it waits for a good part of it.
        if (stale := min(keep_from, self.stop) - self.start) > len(self.samples) // 8:
            del self.samples[:stale], self._offsets[:stale]
            self.start += stale
        self._offsets += run[0]
        self.samples += run[1]
        self.stop = self.start + len(self.samples)
        return True

    def bookmark(self, number: int) -> Bookmark:
        offset = self._offsets[number - self.start]  # Always 0 where the source cannot seek.
        return Bookmark(number - number % self._block, offset) if offset else Bookmark()


class Shards:
    """`seed` is None for no shuffling. Samples are shuffled within blocks of `block`."""

    def __init__(self, shards: Any, read: Read | None, seed: int | None, block: int) -> None:
        self._seed, self._block = seed, block
        self._read = read
        self._dataset: Any = None
        self._tells_epoch = True
        # The shards that release 0.1.0 made of the same argument, and how a script can still name those.
        self._former: tuple[Sequence[Any], str] | None = None
        if hasattr(shards, "num_shards") and callable(getattr(shards, "shard", None)):
            self._items = self._from_hugging_face(shards)
        else:
            self._items = self._from_names(shards) if _is_path(shards) else _listed(shards)
            for item in self._items if read is None else ():
                _check_shard(item)
        if not self._items:
            raise ConfigurationError("the stream has no shards")

    def __len__(self) -> int:
        return len(self._items)

    def description(self) -> dict[str, Any]:
        """All that gives a position its meaning. The files' common folder is left out, so that they can be moved."""
        return self._describe(self._items) | ({} if self._tells_epoch else {"set_epoch": False})

    def advice(self, saved: dict[str, Any]) -> str:
        """What the script must do to go on from a position with another description."""
        if self._former and saved == self._describe(self._former[0]):
            return f"The job began under an earlier release, which {self._former[1]}. Or else start the job anew"
        return "It needs the same shards, with the same names and in the same order"

    def open(self, epoch: int, place: int, bookmark: Bookmark) -> Window:
        """The shard at this place in the epoch's order, from the bookmark on, or from its start if it cannot seek."""
        number = place
        if self._seed is not None:
            page, at = divmod(place, _PLACES_AT_ONCE)
            number = _order(page * _PLACES_AT_ONCE, len(self._items), self._seed, epoch)[at]
        item = self._items[number]
        name = _name(item) if _is_path(item) else f"shard {number}"
        runs, first = self._runs(name, item, epoch, bookmark)
        if self._seed is not None and self._block > 1:
            runs = _shuffled_blocks(runs, first, self._block, (self._seed << 128) + (number << 64), epoch)
        return Window(name, runs, first, self._block)

    def samples(self, epoch: int, place: int, bookmark: Bookmark) -> Iterator[tuple[Bookmark, Any]]:
        """One shard's samples from the number `bookmark.sample` on, each with its own bookmark."""
        window = self.open(epoch, place, bookmark)
        for number in itertools.count(bookmark.sample):
            while window.stop <= number:
                if not window.read(number):
                    return
            yield window.bookmark(number), window.samples[number - window.start]

    def _from_hugging_face(self, dataset: Any) -> list[Any]:
        if getattr(getattr(dataset, "_distributed", None), "world_size", 1) > 1:
            raise ConfigurationError(
                "the dataset is one node's part of the data, and the stream divides it among the replicas itself: "
                "drop split_dataset_by_node"
            )
        count, pipeline = dataset.num_shards, getattr(dataset, "_ex_iterable", None)
        if count > 1 and _is_shardable(pipeline) and not getattr(dataset, "_starting_state_dict", None):
            self._dataset = dataset
            return list(range(count))
        self._tells_epoch = not _cuts_a_shuffle(pipeline)
        former = f"[dataset.shard({count}, n) for n in range({count})]" if count > 1 else "[dataset]"
        how = f"could give other rows than the dataset does. To go on with those, pass {former} as the shards"
        self._former = (range(count), how)
        return [dataset]

    def _from_names(self, pattern: Any) -> list[Any]:
        found, shards = [], []
        for name in _expanded(os.path.expanduser(pattern)):
            paths = _matching(name)
            found += paths
            shards += paths if paths == [name] else _only_shards(name, paths)
        if others := set(found).difference(shards):
            former = [path for path in found if path not in others or os.path.isfile(path)]
            names = ", ".join(path for path in former if path in others)
            self._former = (former, f"took {names} for data. To go on, pass a sorted list of the files with those")
        return shards

    def _describe(self, items: Sequence[Any]) -> dict[str, Any]:
        names = [_name(item) for item in items if _is_path(item)]
        folder = os.path.commonprefix(names).rpartition("/")[0]  # noqa: RUF071  They may be URLs.
        listing = "\0".join(name.removeprefix(folder).lstrip("/") for name in names)
        digest = hashlib.sha256(os.fsencode(listing)).hexdigest()[:16]
        return {"shards": len(items), "names": digest, "seed": self._seed, "shuffle_block": self._block}

    def _runs(self, name: str, shard: Any, epoch: int, bookmark: Bookmark) -> tuple[Runs, int]:
        """The shard's samples, and the number of the first."""
        if self._dataset is not None:
            shard = self._dataset.shard(len(self), shard)
        if self._read is None and _is_path(shard):
            return read_file(os.fspath(shard), bookmark.offset), bookmark.sample
        opener = functools.partial(self._read, shard) if self._read else lambda: shard
        source = opener()
        if isinstance(source, io.BufferedIOBase) and source.seekable():
            return read_raw_lines(name, source, opener, bookmark.offset), bookmark.sample
        if hasattr(source, "_ex_iterable"):
            source = _unshared(source)
        if hasattr(source, "set_epoch") and self._tells_epoch:
            source.set_epoch(epoch)
        return _from_the_start(source), 0


@functools.lru_cache(maxsize=4)
def _order(start: int, size: int, seed: int, epoch: int) -> list[int]:
    return shuffled(start, min(start + _PLACES_AT_ONCE, size), size, seed, epoch)


def _shuffled_blocks(runs: Runs, first: int, size: int, seed: int, epoch: int) -> Runs:
    """Each sample has its block's offset, since only the whole block can be read again."""
    entries = itertools.chain.from_iterable(itertools.starmap(zip, runs))
    while block := list(itertools.islice(entries, size)):
        order = shuffled(0, len(block), len(block), seed + first, epoch)
        yield [block[0][0]] * len(block), [block[each][1] for each in order]
        first += len(block)


def _from_the_start(shard: Iterable[Any]) -> Runs:
    """One sample at a time, since each may be large or slow to make."""
    with shard if isinstance(shard, io.IOBase) else contextlib.nullcontext():
        for sample in shard:
            yield (0,), (sample,)


def _is_path(item: object) -> bool:
    return isinstance(item, (str, os.PathLike))


def _name(path: Any) -> str:
    return str(path).partition("?")[0]  # Less a URL's signature.


def _listed(shards: Any) -> list[Any]:
    if isinstance(shards, Mapping):
        raise ConfigurationError(f"shards is a dict: pick one of its splits, {list(shards)[:5]}")
    if isinstance(shards, Iterator | Set):
        raise ConfigurationError(
            f"a {type(shards).__name__} does not give every replica the same things in the same order: "
            "pass a sorted list of shards, or a dataset that can be iterated over again"
        )
    return list(shards) if isinstance(shards, Sequence) else [shards]


def _check_shard(item: Any) -> None:
    if _is_path(item) and "://" not in str(item):
        check_readable(os.fspath(item))
    elif _is_path(item) or not isinstance(item, Iterable) or isinstance(item, Mapping | Iterator | Set):
        raise ConfigurationError(
            f"a shard must be a local file or a dataset that can be iterated over again, not {item!r:.80}: "
            "pass read=, a function from a shard to its samples"
        )


def _expanded(pattern: str) -> list[str]:
    """The names that braces such as `train-{000..127}.tar` stand for, unless they are part of a real name."""
    if "{" not in pattern or os.path.lexists(pattern) or glob.glob(pattern, recursive=True):
        return [pattern]
    try:
        return list(braceexpand(pattern, escape=False))
    except ValueError:
        raise ConfigurationError(f"no file matches {pattern!r}, and its braces are not in pairs") from None


def _matching(pattern: str) -> list[str]:
    """All that a name, a folder or a glob stands for. Hidden files match only a pattern that has their dot."""
    if "://" in pattern or os.path.isfile(pattern):
        return [pattern]
    if os.path.lexists(pattern) and not os.path.isdir(pattern):
        raise ConfigurationError(f"{pattern!r} is a dead link, or not a regular file")
    everything = os.path.join(glob.escape(pattern), "*") if os.path.isdir(pattern) else pattern
    return sorted(glob.glob(everything, recursive=True))


def _only_shards(pattern: str, paths: list[str]) -> list[str]:
    """The shards among what a folder or a glob holds. Whatever may or may not be one is refused."""

    candidates = [path for path in paths if not _NOT_DATA.fullmatch(os.path.basename(path))]
    files = list(filter(os.path.isfile, candidates))
    if others := sorted(set(candidates).difference(files)):
        entered = {folder for path in paths for folder in PurePath(path).parents}
        for path in others:
            if not os.path.isdir(path):
                _refuse(pattern, path, "which is a dead link or not a regular file")
            if PurePath(path) not in entered and glob.glob(os.path.join(glob.escape(path), "*")):
                _refuse(pattern, path, "a folder whose files would be left out (a glob with ** takes them in)")
    if not files:
        raise ConfigurationError(f"no file matches {pattern!r}" + (", apart from " + paths[0] if paths else ""))
    _check_alike(pattern, files)
    return files


def _check_alike(pattern: str, files: list[str]) -> None:
    """Refuse a file with another suffix than most, or one without a number where most are a numbered series."""
    kinds = [re.sub(r"\d+", "0", format_of(path)) for path in files]  # A suffix may be `.tfrecord-00001`.
    stems = [re.sub(r"\d+", "0", re.sub(r"(\.[A-Za-z]\w*)+$", "", os.path.basename(path))) for path in files]
    (usual, _), (series, length) = Counter(kinds).most_common(1)[0], Counter(stems).most_common(1)[0]
    for path, kind, stem in zip(files, kinds, stems, strict=True):
        if kind != usual:
            _refuse(pattern, path, f"which is of another kind than {files[kinds.index(usual)]!r}")
        if "0" in series and "0" not in stem and 2 * length > len(files):
            _refuse(pattern, path, f"which is not one of the numbered files such as {files[stems.index(series)]!r}")


def _refuse(pattern: str, path: str, cause: str) -> NoReturn:
    raise ConfigurationError(
        f"{pattern!r} takes in {path!r}, {cause}. Move it away, or name the shards with a narrower glob or a list. "
        "A job that has already begun needs the sorted list of the files that it began with"
    )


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


def _unshared(dataset: Any) -> Any:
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
