"""The files that a stream reads without help: WebDataset tars, JSON lines and lines of text, compressed or not.

Each reader starts at a byte offset, and gives every sample with the offset from which it can be read again.
"""

import bz2
import gzip
import io
import json
import lzma
import tarfile
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, Self

from lighthouse_client.errors import ConfigurationError

Samples = Generator[tuple[int, Any], None, None]

_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def check_readable(path: Path) -> None:
    if _format(path) not in _READERS:
        raise ConfigurationError(
            f"ElasticStream reads {', '.join(_READERS)} files by itself. For {str(path)!r}, "
            "pass read=, a function from a shard to its samples"
        )


def read_file(path: Path, offset: int) -> Samples:
    with _DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
        try:
            file.seek(offset)
            yield from _READERS[_format(path)](file)
        except (ValueError, EOFError, tarfile.TarError, gzip.BadGzipFile, lzma.LZMAError) as error:
            raise ConfigurationError(f"cannot read {path}: {error}") from error


def _format(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix == ".tgz":
        return ".tar"
    return Path(path.stem).suffix.lower() if suffix in _DECOMPRESSORS else suffix


def _lines(file: io.BufferedIOBase, parse: Callable[[str], Any] = str) -> Iterator[tuple[int, Any]]:
    offset = file.tell()
    for line in file:
        try:
            text = line.decode("utf-8-sig").rstrip("\r\n")
            if "\0" in text:
                raise ValueError("it holds a zero byte, as UTF-16 does")
            if text.strip():
                yield offset, parse(text)
        except ValueError as error:
            kind = "JSON in UTF-8" if parse is json.loads else "text in UTF-8"
            raise ValueError(f"the line at byte {offset} is not {kind} ({error})") from error
        offset += len(line)


def _json_lines(file: io.BufferedIOBase) -> Iterator[tuple[int, Any]]:
    return _lines(file, json.loads)


def _json_objects(file: io.BufferedIOBase) -> Iterator[tuple[int, Any]]:
    """Some datasets give JSON lines this suffix. A file that is one JSON array must not pass for one sample."""
    for offset, sample in _json_lines(file):
        if isinstance(sample, list):
            raise ValueError("it holds a JSON array, where one object a line is needed")
        yield offset, sample


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end of the archive, which would drop samples silently."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"it is damaged or cut short at byte {archive.offset} ({error})") from None


def _tar_samples(file: io.BufferedIOBase) -> Iterator[tuple[int, Any]]:
    """Neighbours such as `7.jpg` and `7.cls` make the sample `{"__key__": "7", "jpg": bytes, "cls": bytes}`."""
    offset = 0
    sample: dict[str, Any] = {}
    with tarfile.open(fileobj=file, mode="r:", tarinfo=_StrictHeader) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # Or it would keep every header.
            folder, slash, name = member.name.rpartition("/")
            stem, _, field = name.partition(".")
            if not (member.isreg() and stem and field):  # Folders, and hidden files such as those that macOS adds.
                continue
            if sample.get("__key__") != folder + slash + stem:
                if sample:
                    yield offset, sample
                offset, sample = member.offset, {"__key__": folder + slash + stem}
            if field.lower() in sample:
                raise ValueError(f"it holds {member.name} twice")
            content = archive.extractfile(member)
            assert content is not None
            sample[field.lower()] = content.read()
    if sample:
        yield offset, sample


_READERS: dict[str, Callable[[Any], Iterator[tuple[int, Any]]]] = {
    ".tar": _tar_samples,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_objects,
    ".txt": _lines,
}
