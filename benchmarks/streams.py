"""The samples a second that ElasticStream reads from JSON lines, against a plain DataLoader over the same files.

Target: 0.8 of the DataLoader's.
"""

import itertools
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from benchmarks import servers
from lighthouse_client.training import ElasticStream
from tests.data.consumers import source_of

SAMPLES, BATCH_SIZE, TURNS = 200_000, 32, 5
SHARDS, WORKERS = (10, 10_000), (0, 2)
# With `list`, no collating hides the cost of reading.
COLLATORS: dict[str, Callable[[list[Any]], Any]] = {"default_collate": default_collate, "list": list}


class JsonLines(IterableDataset):
    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        for path in self.paths[worker.id :: worker.num_workers] if worker else self.paths:
            with open(path, encoding="utf-8") as file:
                for line in file:
                    yield json.loads(line)


def write_shards(directory: Path, shards: int) -> list[str]:
    paths = [directory / f"part-{number:05}.jsonl" for number in range(shards)]
    for number, path in enumerate(paths):
        rows = ({"id": each, "text": "some words " * (5 + each % 10)} for each in range(number, SAMPLES, shards))
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return list(map(str, paths))


def plain(paths: list[str], **loading: Any) -> Iterator[Any]:
    yield from DataLoader(JsonLines(paths), BATCH_SIZE, **loading)


def elastic(paths: list[str], **loading: Any) -> Iterator[Any]:
    """With all that a replica asks of its stream in a step."""
    stream = source_of(lambda replica: ElasticStream(replica, paths, BATCH_SIZE, epochs=1, **loading))
    while not stream._exhausted():
        stream._count()
        for batch, _ in stream:
            yield batch
        if stream._has_news():
            stream._hear([stream._note()])
        stream._advance([stream._report()])
    stream._close()


def samples_per_s(batches: Iterator[Any]) -> float:
    """Over a whole epoch, with the start and the end of the workers."""
    start_s = time.perf_counter()
    samples = sum(len(batch["id"] if isinstance(batch, dict) else batch) for batch in batches)
    assert samples == SAMPLES
    return samples / (time.perf_counter() - start_s)


def measure() -> list[dict[str, Any]]:
    """The two take turns, so that noise falls on both alike. Each figure is the median of the turns."""
    results = []
    for shards in SHARDS:
        with servers.scratch() as directory:
            paths = write_shards(directory, shards)
            for workers, collator in itertools.product(WORKERS, COLLATORS):
                loading = {"num_workers": workers, "collate_fn": COLLATORS[collator]}
                turns = [[samples_per_s(way(paths, **loading)) for way in (plain, elastic)] for _ in range(TURNS)]
                theirs, ours = map(median, zip(*turns, strict=True))
                case = {"shards": shards, "workers": workers, "collator": collator}
                results.append({**case, "plain": theirs, "stream": ours, "ratio": median(b / a for a, b in turns)})
    return results


def report(results: list[dict[str, Any]]) -> list[list[str]]:
    cells = ("{shards:,}", "{workers}", "{collator}", "{plain:,.0f}", "{stream:,.0f}", "{ratio:.2f}")
    header = ["Shards", "Workers", "Collator", "DataLoader", "ElasticStream", "Times the DataLoader's"]
    return [header, *([cell.format(**each) for cell in cells] for each in results)]
