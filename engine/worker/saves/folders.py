"""Where saves lie: each in a folder that is named for its time, beside the others."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from ..transfer.calls import plain
from ..transfer.sources import scratch
from . import format
from .archive import Damaged
from .buckets import SCHEME, InBucket
from .storage import Folder, OnDisk

DEFAULT = "TPUKERNEL_SAVES"


def rank() -> int:
    return int(os.environ["TPUKERNEL_RANK"])


def kept() -> OnDisk:
    """Of `%pxrestart --keep`. It goes with the engine."""
    return OnDisk(scratch() / "kept", lasts=False)


def resolve(typed: str | None) -> Folder:
    folder = typed or os.environ.get(DEFAULT)
    if not folder:
        error = ValueError("this slice has no shared storage")
        raise plain(error, "name a folder that all hosts reach or gs://BUCKET/PATH, or start it with `--save-dir`")
    if folder.startswith(SCHEME) and folder.removeprefix(SCHEME).partition("/")[0]:
        return InBucket(folder)
    if "://" in folder:
        raise plain(ValueError(f"{folder} is not a folder"), "name a folder of the hosts, or gs://BUCKET/PATH")
    return OnDisk(Path(os.path.abspath(os.path.expanduser(folder))))


def check_version(described: dict[str, Any], folder: Folder) -> None:
    if described.get("format") != format.VERSION:
        error = ValueError(f"{folder} has format {described.get('format')}, and this tpukernel reads {format.VERSION}")
        raise plain(error, "upgrade tpukernel")


def manifest(folder: Folder) -> dict[str, Any]:
    try:
        with folder.open(format.MANIFEST) as file:
            found = json.loads(file.read())
        if found["format"] == format.VERSION and not {"hosts", "bytes", "variables", "in_step"} <= found.keys():
            raise ValueError("it lacks a field")
    except (OSError, ValueError, TypeError, KeyError) as cause:
        raise Damaged(f"can't read {folder}/{format.MANIFEST}: {cause}") from None
    return dict(found)


def is_whole(folder: Folder) -> bool:
    try:
        folder.open(format.MANIFEST).close()
    except (FileNotFoundError, PermissionError):  # The second is somebody else's.
        return False
    return True


def saves_in(folder: Folder) -> list[Folder]:
    """The whole ones, the oldest first."""
    return (
        [folder] if is_whole(folder) else list(filter(is_whole, (folder / name for name in sorted(folder.folders()))))
    )
