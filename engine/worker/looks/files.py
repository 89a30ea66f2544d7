"""The host's side of `%pxfetch`: which files some paths mean, and pieces of them."""

from __future__ import annotations

import glob
import hashlib
import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..output.jobs import RANK
from ..transfer.calls import Answer, plain
from .peeks import Refusal

MOST_FILES = 100_000
BLOCK = 1 << 20


def describe(source: str, name: str) -> dict[str, Any]:
    """A file that grows, as a log does, is taken as far as it goes now."""
    hashed, size = hashlib.sha256(), 0
    with open(source, "rb") as file:
        found = os.fstat(file.fileno())
        while size < found.st_size and (block := file.read(min(BLOCK, found.st_size - size))):
            hashed.update(block)
            size += len(block)
        if not found.st_size and file.read(1):
            raise OSError("the system makes it up as it is read; copy it to a file first")
    mode = stat.S_IMODE(found.st_mode)
    return {"source": source, "name": name, "size": size, "sha256": hashed.hexdigest(), "mode": mode}


def _absolute(path: str | Path) -> str:
    """After a link, `..` is the parent of where that leads. `abspath` alone would name another file."""
    parts = Path(path).parts
    if ".." not in parts:
        return os.path.abspath(path)
    after = len(parts) - parts[::-1].index("..")
    return os.path.join(os.path.realpath(Path(*parts[:after])), *parts[after:])


def _matches(typed: str) -> tuple[Path, Iterator[str]]:
    """The folder that names start at, and what the path means. As with `cp`, a folder keeps its own name."""
    path = os.path.expanduser(typed)
    if os.path.lexists(path):
        return Path(_absolute(path)).parent, iter([path])
    fixed = itertools.takewhile(lambda part: not glob.has_magic(part), Path(path).parts)
    return Path(_absolute(Path(*fixed))), glob.iglob(path, recursive=True)


def _files_in(path: str, warnings: list[str], walked: set[str]) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    elif path not in walked:
        unreadable: list[OSError] = []
        for folder, inner, files in os.walk(path, onerror=unreadable.append):
            walked.add(folder)
            inside = [os.path.join(folder, name) for name in inner]
            warnings += (f"Left out {each}: it is a link to a folder" for each in inside if os.path.islink(each))
            yield from (os.path.join(folder, name) for name in files)
        warnings += (f"Left out {cause.filename}: {cause.strerror}" for cause in unreadable)


def _sources(paths: list[str], warnings: list[str]) -> dict[str, str]:
    """By the name that each is to have."""
    sources: dict[str, str] = {}
    for typed in paths:
        (base, matches), walked, is_empty = _matches(typed), set[str](), True
        for source in (each for match in matches for each in _files_in(_absolute(match), warnings, walked)):
            name, is_empty = os.path.relpath(source, base), False
            if sources.setdefault(name, source) != source:
                raise Refusal(f"{sources[name]} and {source} would both be `{name}`", "fetch them to different folders")
            if len(sources) > MOST_FILES:
                raise Refusal(f"{typed} has more than {MOST_FILES:,} files", "fetch a part, or pack it with `tar`")
        if is_empty:
            warnings.append(f"No file in {typed}" if walked else f"Nothing matches {typed}")
    return sources


def listing(paths: list[str]) -> dict[str, Any]:
    files, warnings = [], list[str]()
    for name, source in sorted(_sources(paths, warnings).items()):
        try:
            source.encode()
            if not stat.S_ISREG(os.stat(source).st_mode):
                raise OSError("it is not a regular file")
            files.append(describe(source, name))
        except UnicodeError:
            warnings.append(f"Left out {source!a}: its name is not UTF-8")
        except OSError as cause:
            warnings.append(f"Left out {source}: {cause.strerror or cause}")
    return {"files": files, "warnings": warnings}


def run(shell: object, buffers: object, paths: list[str]) -> Answer:
    try:
        return listing(paths), ()
    except Refusal as refusal:
        raise plain(ValueError(f"nothing was fetched: {refusal}"), refusal.hint) from None


def read(pieces: dict[str, list[tuple[str, int, int]]]) -> bytes:
    """`pieces` has each rank's files, offsets and lengths."""
    sent = []
    for source, offset, length in pieces.get(RANK, ()):
        try:
            with open(source, "rb") as file:
                file.seek(offset)
                data = file.read(length)
        except OSError as cause:
            raise Refusal(f"{source} can't be read any more: {cause.strerror}", "try again") from None
        if len(data) < length:
            raise Refusal(f"{source} got shorter while it was being fetched", "try again")
        sent.append(data)
    return b"".join(sent)
