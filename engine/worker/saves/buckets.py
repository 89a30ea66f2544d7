"""A folder in Cloud Storage. Google's library finds the credentials, tries again and checks what it uploads."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
from collections.abc import Iterator
from typing import Any

from ..transfer.calls import plain

SCHEME = "gs://"
# What one request carries. Reading a small member fetches this much.
UPLOADED, DOWNLOADED = 32 << 20, 8 << 20


@contextlib.contextmanager
def _asking() -> Iterator[None]:
    """The library's errors come from four packages."""
    try:
        yield
    except Exception as cause:
        if not type(cause).__module__.startswith(("google.", "requests.", "urllib3.")):
            raise
        kind = FileNotFoundError if getattr(cause, "code", None) == 404 else OSError
        raise kind(f"Cloud Storage: {type(cause).__name__}: {cause}"[:500]) from None


@functools.cache
def _client() -> Any:
    try:
        storage = importlib.import_module("google.cloud.storage")
    except ImportError:
        error = ImportError(f"{SCHEME} needs google-cloud-storage on the hosts")
        raise plain(error, "run `%pip install google-cloud-storage`, or start the slice with it in `--pip`") from None
    return storage.Client(project=None)


class _Reader(io.RawIOBase):
    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def read(self, size: int = -1) -> Any:
        with _asking():
            return self._reader.read(size)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> Any:
        return self._reader.seek(offset, whence)


class InBucket:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._bucket, _, self._prefix = f"{self._url}/".removeprefix(SCHEME).partition("/")
        self.name = self._url.rpartition("/")[2]

    def __str__(self) -> str:
        return self._url

    def __truediv__(self, name: str) -> InBucket:
        return InBucket(f"{self._url}/{name}")

    def _blob(self, name: str) -> Any:
        return _client().bucket(self._bucket).blob(self._prefix + name)

    def create(self) -> None:
        """A bucket has no folders."""

    @contextlib.contextmanager
    def new_file(self, name: str) -> Iterator[Any]:
        # The condition makes it safe to try again, which older versions of the library ask for.
        options = {"chunk_size": UPLOADED, "ignore_flush": True, "if_generation_match": 0, "checksum": "crc32c"}
        with _asking(), self._blob(name).open("wb", **options) as file:
            yield file

    def open(self, name: str) -> Any:
        with _asking():
            (blob := self._blob(name)).reload()
            return _Reader(blob.open("rb", chunk_size=DOWNLOADED))

    def _list(self) -> tuple[dict[str, int], list[str]]:
        with _asking():
            found = _client().list_blobs(self._bucket, prefix=self._prefix, delimiter="/")
            files = {blob.name.removeprefix(self._prefix): blob.size for blob in found}
        files.pop("", None)  # What the console and GCS FUSE make for a folder.
        return files, [prefix.removeprefix(self._prefix).rstrip("/") for prefix in found.prefixes]

    def files(self) -> dict[str, int]:
        return self._list()[0]

    def folders(self) -> list[str]:
        return self._list()[1]

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), _asking():
            self._blob(name).delete()

    def remove_all(self) -> None:
        with contextlib.suppress(OSError):
            for name in self.files():
                self.remove(name)

    def free(self) -> None:
        return None
