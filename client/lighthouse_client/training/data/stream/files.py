"""The files that a stream reads without help: WebDataset tars, JSON lines and lines of text, compressed or not.

Each reader starts at a byte offset, and gives every sample with the offset from which it can be read again.
"""

import bz2
import functools
import gzip
import io
import itertools
import json
import lzma
import os
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from lighthouse_client.errors import ConfigurationError

Run = tuple[Sequence[int], Sequence[Any]]
"""A few neighbours in a shard: their offsets, and the samples."""
Runs = Iterator[Run]

_Reader = Callable[[str, io.BufferedIOBase, int], Runs]
"""Takes the file's name, the file, and the offset at which it stands."""

MAX_LINE_BYTES = 64 * 2**20
_RUN_BYTES = 2**15

_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError)
# The first argument of `datasets.load_dataset` for each format.
_BUILDERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".txt": "text",
    ".tar": "webdataset",
}
_OWN_READER = "pass read=, a function from a shard to its samples"
_scan_json = json.JSONDecoder().scan_once  # type: ignore[attr-defined]


class _BadLine(Exception):
    """Its arguments are the line's offset and what is wrong with it. Only `_read` turns that into a line number."""


def format_of(path: str) -> str:
    """The file's suffix, less that of a compression which the stream can undo."""
    suffix = _suffix(path)
    if suffix == ".tgz":
        return ".tar"
    return _suffix(path[: -len(suffix)]) if suffix in _DECOMPRESSORS else suffix


def check_readable(path: str) -> None:
    if format_of(path) not in _READERS:
        call = _datasets_call(path)
        raise ConfigurationError(
            f"ElasticStream reads only {', '.join(_READERS)} files by itself, plain or as .gz, .bz2 or .xz. "
            f"For {path!r}, {_OWN_READER}" + (f", or pass as the shards {call}" if call else "")
        )


def read_file(path: str, offset: int) -> Runs:
    return _read(path, _open(path), functools.partial(_open, path), offset, _READERS[format_of(path)])


def read_raw_lines(name: str, file: io.BufferedIOBase, open_again: Callable[[], Any], offset: int) -> Runs:
    """The lines of a binary file that the script has opened, as bytes."""
    return _read(name, file, open_again, offset or file.tell(), _raw_lines)  # It may have read past a header.


def _suffix(path: str) -> str:
    _, dot, suffix = path.rpartition(os.sep)[2].rpartition(".")
    return dot and dot + suffix.lower()


def _open(path: str) -> Any:
    if (decompressor := _DECOMPRESSORS.get(_suffix(path))) is None:
        return open(path, "rb", buffering=io.DEFAULT_BUFFER_SIZE)  # Naming the size saves a system call.
    file = decompressor(path, "rb")
    if isinstance(file, bz2.BZ2File | lzma.LZMAFile):
        # These take damage near the start of a later stream, such as pbzip2 writes, for the end of the file.
        file._buffer.raw._trailing_error = ()  # type: ignore[union-attr]
    return file


def _read(name: str, file: Any, open_again: Callable[[], Any], offset: int, reader: _Reader) -> Runs:
    """What the reader gives. The text of an error does not depend on `offset`, so all replicas report the same."""
    try:
        with file:
            if offset:
                file.seek(offset)
            yield from reader(name, file, offset)
    except (_BadLine, tarfile.TarError, *_DAMAGE) as error:
        if getattr(error, "errno", None):  # The machine has failed, and the file may be sound.
            raise
        with open_again() as again:
            # Damaged compression may first show as a bad line or header, or not, depending on where reading began.
            cause = _compression_damage(again, has_lines=reader is not _tar_samples)
            if not cause and isinstance(error, _BadLine):
                cause = f"line {_line_number(again, error.args[0])} {error.args[1]}"
        raise ConfigurationError(f"cannot read {name}: {cause or error}") from error


def _compression_damage(file: io.BufferedIOBase, *, has_lines: bool) -> str | None:
    line, size = 1, 0
    try:
        while isinstance(file, gzip.GzipFile | bz2.BZ2File | lzma.LZMAFile) and (data := file.read1(2**12)):
            line, size = line + data.count(b"\n"), size + len(data)
    except _DAMAGE as error:
        where = f"line {line}" if has_lines else f"byte {size} of the archive"
        return f"its compressed data is damaged or cut short, which shows at {where} ({error})"
    return None


def _line_number(file: io.BufferedIOBase, offset: int) -> int:
    file.seek(0)
    line = 1
    while data := file.read(min(offset, 2**20)):
        line, offset = line + data.count(b"\n"), offset - len(data)
    return line


def _datasets_call(path: str) -> str:
    suffix = format_of(path.lower().removesuffix(".zst").removesuffix(".zstd").removesuffix(".lz4"))
    if suffix not in _BUILDERS:
        return ""
    separator = ', sep="\\t"' if suffix == ".tsv" else ""
    return (
        f'datasets.load_dataset("{_BUILDERS[suffix]}", data_files={path!r}{separator}, split="train", streaming=True)'
    )


def _raw_lines(path: str, file: io.BufferedIOBase, offset: int) -> Runs:
    while data := file.read(_RUN_BYTES):
        lines = io.BytesIO(data).readlines()
        if not lines[-1].endswith(b"\n"):
            lines[-1] += file.readline(MAX_LINE_BYTES + 1 - len(lines[-1]))
        *offsets, offset = itertools.accumulate(map(len, lines), initial=offset)
        if len(lines[-1]) > MAX_LINE_BYTES:
            yield offsets[:-1], lines[:-1]
            cause = f"is longer than the limit of {MAX_LINE_BYTES >> 20} MiB. For such lines, {_OWN_READER}"
            raise _BadLine(offsets[-1], cause + _other_forms(path))
        yield offsets, lines
        if len(data) < _RUN_BYTES:  # A buffered file gives less only at its end.
            return


def _parse_each(parse: Callable[[str], Any], path: str, lines: Run) -> Runs:
    """The lines that are not blank. Those before a bad one are given first, so that it stops the job at its place."""
    offsets, samples, fault = [], [], None
    for offset, line in zip(*lines, strict=True):
        try:
            text = line.decode().removeprefix("\ufeff").rstrip("\r\n")
            if text.strip():
                samples.append(parse(text))
                offsets.append(offset)
        except (ValueError, RecursionError) as error:
            fault = _BadLine(offset, _fault(path, offset, line, error))
            break
    if samples:
        yield offsets, samples
    if fault:
        raise fault


def _fault(path: str, offset: int, line: bytes, error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"is not in UTF-8 ({error})"
    if b"\0" in line:
        return "is not text in UTF-8: it holds a zero byte, as UTF-16 and damaged files do"
    if b"\r" in line.rstrip(b"\r\n"):
        return (
            "holds a carriage return (CR), and only LF or CR LF ends a line. Replace each by LF or a space, "
            f"or pass as the shards {_datasets_call(path)}"
        )
    if not isinstance(error, json.JSONDecodeError):
        return f"is not a sample: {error}{_other_forms(path)}"
    opens_document = offset == 0 or line.strip() in (b"[", b"{")
    return f"is not JSON ({error.msg}: column {error.pos + 1})" + (_other_forms(path) if opens_document else "")


def _other_forms(path: str) -> str:
    """A sentence on what else the file may be, and how to read that."""
    call = f"pass as the shards {_datasets_call(path)}"
    return {
        "text": f". If the file's lines end with CR, {call}",
        "json": f'. If the file is one JSON document, {call}, with field="data" if the rows are under the key "data"',
    }.get(_BUILDERS.get(format_of(path), ""), "")


def _text_lines(path: str, file: io.BufferedIOBase, start: int) -> Runs:
    for lines in _raw_lines(path, file, start):
        yield from _parse_each(_parse_text, path, lines)


def _parse_text(line: str) -> str:
    if "\0" in line or "\r" in line:
        raise ValueError("it holds a control character")
    return line


def _json_lines(path: str, file: io.BufferedIOBase, start: int, *, any_value: bool = True) -> Runs:
    """A file that is one JSON document must not pass for one sample, so such a first line waits for a second."""
    runs = _json_runs(path, file, start, any_value)
    ahead = list(itertools.islice(runs, 1))
    if start == 0 and ahead and len(ahead[0][1]) == 1:
        (offset,), (sample,) = ahead[0]
        if not any_value or _holds_rows(sample):
            ahead += itertools.islice(runs, 1)
            if len(ahead) == 1:
                cause = f"is the file's only JSON value. If that is one sample, {_OWN_READER}"
                raise _BadLine(offset, cause + _other_forms(path))
    return itertools.chain(ahead, runs)


def _json_runs(path: str, file: io.BufferedIOBase, start: int, any_value: bool) -> Runs:
    for offsets, lines in _raw_lines(path, file, start):
        values = _scan_all(lines)
        if values and (any_value or list not in map(type, values)):
            yield offsets, values
        else:
            yield from _parse_each(json.loads if any_value else _parse_object, path, (offsets, lines))


def _scan_all(lines: Sequence[bytes]) -> Sequence[Any]:
    """What `json.loads` gives for each line, in half the time. Nothing unless each is exactly one value."""
    try:
        texts = b"".join(lines).decode().replace("\r\n", "\n").removesuffix("\n").split("\n")
        values, ends = zip(*map(_scan_json, texts, itertools.repeat(0)), strict=True)
    except (ValueError, RecursionError):
        return ()
    return values if ends == tuple(map(len, texts)) else ()


def _parse_object(line: str) -> Any:
    if isinstance(value := json.loads(line), list):
        raise ValueError("it is a JSON array, where one object a line is needed")
    return value


def _holds_rows(value: Any) -> bool:
    rows = value.get("data") if isinstance(value, dict) else value
    return isinstance(rows, list) and any(isinstance(row, dict | str) for row in rows)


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


def _tar_samples(path: str, file: io.BufferedIOBase, start: int) -> Runs:
    """Neighbours such as `7.jpg` and `7.cls` make the sample `{"__key__": "7", "jpg": bytes, "cls": bytes}`."""
    offset = start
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
                    yield [offset], [sample]
                offset, sample = member.offset, {"__key__": folder + slash + stem}
            if field.lower() in sample:
                raise tarfile.ReadError(f"it holds {member.name} twice")
            content = archive.extractfile(member)
            assert content is not None
            sample[field.lower()] = content.read()
    while file.read(_RUN_BYTES):  # A compressed file's checksum is at its very end.
        pass
    if sample:
        yield [offset], [sample]


_READERS: dict[str, _Reader] = {
    ".tar": _tar_samples,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    # Some datasets give JSON lines this suffix, which more often means one document.
    ".json": functools.partial(_json_lines, any_value=False),
    ".txt": _text_lines,
}
