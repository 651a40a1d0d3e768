"""The files that a name, a folder, a glob or a range in braces stands for."""

import glob
import os
import re
from collections import Counter
from pathlib import PurePath
from typing import NoReturn

from braceexpand import braceexpand

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training.data.stream.files import format_of

# What people, Spark and desktops put beside data.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(txt|md|rst))?|_success|_temporary|_(common_)?metadata|_(started|committed)_\d+"
    r"|__macosx|__pycache__|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)


def expanded(pattern: str) -> list[str]:
    """The names that braces such as `train-{000..127}.tar` stand for, unless they are part of a real name."""
    if "{" not in pattern or os.path.lexists(pattern) or glob.glob(pattern, recursive=True):
        return [pattern]
    try:
        return list(braceexpand(pattern, escape=False))
    except ValueError:
        raise ConfigurationError(f"no file matches {pattern!r}, and its braces are not in pairs") from None


def matching(pattern: str) -> list[str]:
    """All that a name, a folder or a glob stands for. Hidden files match only a pattern that has their dot."""
    if "://" in pattern or os.path.isfile(pattern):
        return [pattern]
    if os.path.lexists(pattern) and not os.path.isdir(pattern):
        raise ConfigurationError(f"{pattern!r} is a dead link, or not a regular file")
    everything = os.path.join(glob.escape(pattern), "*") if os.path.isdir(pattern) else pattern
    return sorted(glob.glob(everything, recursive=True))


def only_shards(pattern: str, paths: list[str]) -> list[str]:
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
