"""The little that a save needs of a folder. `buckets.py` has the same for Cloud Storage."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol


class Folder(Protocol):
    """What fails raises `OSError`. One that does not exist is empty."""

    @property
    def name(self) -> str: ...

    def __truediv__(self, name: str) -> Folder: ...

    def create(self) -> None: ...

    def new_file(self, name: str) -> AbstractContextManager[Any]:
        """It is private, and has its name only once it is whole and stored."""

    def open(self, name: str) -> Any: ...

    def files(self) -> dict[str, int]:
        """With their sizes."""

    def folders(self) -> list[str]: ...

    def remove(self, name: str) -> None: ...

    def remove_all(self) -> None:
        """Other hosts may be doing the same."""

    def free(self) -> int | None: ...


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class OnDisk:
    """Unless it `lasts` beyond a crash of the host, nothing waits for the disk."""

    def __init__(self, path: Path, *, lasts: bool = True) -> None:
        self.path, self.name, self._lasts = path, path.name, lasts

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> OnDisk:
        return OnDisk(self.path / name, lasts=self._lasts)

    def create(self) -> None:
        os.makedirs(self.path, 0o700, exist_ok=True)

    def _sync(self, descriptor: int) -> None:
        if self._lasts:
            os.fsync(descriptor)

    @contextlib.contextmanager
    def new_file(self, name: str) -> Iterator[Any]:
        partial = self.path / f"{name}.partial"
        try:
            with open(partial, "wb", opener=_private) as file:
                yield file
                file.flush()
                self._sync(file.fileno())
            partial.replace(self.path / name)
        finally:
            partial.unlink(missing_ok=True)
        folder = os.open(self.path, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Some network file systems sync only files.
            self._sync(folder)
        os.close(folder)

    def open(self, name: str) -> Any:
        return open(self.path / name, "rb")

    def _entries(self) -> list[os.DirEntry[str]]:
        try:
            return list(os.scandir(self.path))
        except FileNotFoundError:
            return []

    def files(self) -> dict[str, int]:
        whole = (entry for entry in self._entries() if entry.is_file() and not entry.name.endswith(".partial"))
        return {entry.name: entry.stat().st_size for entry in whole}

    def folders(self) -> list[str]:
        return [entry.name for entry in self._entries() if entry.is_dir()]

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def remove_all(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def free(self) -> int:
        return shutil.disk_usage(self.path).free
