"""The calls of `%pxsave`: all hosts `begin` and `complete`, and then one makes the save count with `commit`."""

from __future__ import annotations

import contextlib
import json
import zipfile
from collections.abc import Iterator
from typing import Any

from ..channel import Buffer
from ..frameworks import readiness
from ..output import origins
from ..shell import Shell
from ..transfer.calls import Answer, plain
from . import folders, format, shards, surroundings
from .archive import Archives, Damaged, write_array
from .storage import Folder
from .write import take, variables, write

# By the save's folder, what this host has left to others. It holds the arrays until `complete`.
_left: dict[str, dict[str, shards.Shard]] = {}


@contextlib.contextmanager
def _writing(root: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        error = OSError(f"nothing was saved in {root}: {cause.strerror or cause}")
        raise plain(error, "mend that, or name another folder with `--to`; earlier saves are as they were") from None


def write_missing(folder: Folder, hosts: int, left: dict[str, shards.Shard]) -> dict[str, shards.Shard]:
    """Writes the shards that no other host had after all, so that each host gets back exactly what it held."""
    if not {format.archive(each) for each in range(hosts)} <= folder.files().keys():
        raise OSError("the hosts don't share it, as they would a folder on NFS or a bucket")
    try:
        with Archives(folder, folders.rank(), hosts) as archives:
            missing = {name: shard for name, shard in left.items() if not archives.has_array(name)}
    except Damaged as cause:
        raise OSError(str(cause)) from None
    if missing:
        with folder.new_file(format.archive(folders.rank(), late=True)) as file, zipfile.ZipFile(file, "w") as archive:
            for name, shard in missing.items():
                write_array(archive, name, _unchanged(name, shard), lambda count: None)
    return missing


def _unchanged(name: str, shard: shards.Shard) -> Any:
    with contextlib.suppress(RuntimeError):  # It has been donated.
        if shards.digest(data := shard.read()) == name:
            return data
    raise plain(RuntimeError("nothing was saved: an array changed meanwhile"), "save again")


def write_manifest(folder: Folder, manifest: dict[str, Any]) -> dict[str, Any]:
    size = sum(folder.files().values())
    with folder.new_file(format.MANIFEST) as file:
        file.write(json.dumps({"format": format.VERSION, **manifest, "bytes": size}).encode())
    return {"folder": str(folder), "bytes": size}


def remove_unless_whole(folder: Folder) -> None:
    if not folders.is_whole(folder):
        folder.remove_all()


def begin(shell: Shell, buffers: list[Buffer], to: str | None, save: str, names: list[str]) -> Answer:
    _left.clear()
    root, since = folders.resolve(to), origins.job().out_of_step_since
    taken, _, _ = take(shell, variables(shell, names), readiness.timeout(), since, is_all=not names)
    with _writing(root):
        root.create()
        _left[save] = write(taken, root / save, "Saving")
    return taken.names(), ()


def complete(shell: Shell, buffers: list[Buffer], to: str | None, save: str, hosts: int) -> Answer:
    if (left := _left.pop(save, None)) is None:
        raise plain(RuntimeError("nothing was saved: a restart or another save came in between"), "save again")
    with _writing(root := folders.resolve(to)):
        write_missing(root / save, hosts, left)
    return {"devices": surroundings.local_devices()}, ()


def commit(shell: Shell, buffers: list[Buffer], to: str | None, save: str, manifest: dict[str, Any]) -> Answer:
    with _writing(root := folders.resolve(to)):
        return write_manifest(root / save, manifest), ()


def discard(shell: Shell, buffers: list[Buffer], to: str | None, save: str) -> None:
    _left.pop(save, None)
    remove_unless_whole(folders.resolve(to) / save)
