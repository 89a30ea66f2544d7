"""This host's compiled programs, which outlive its Python. They are code, so the folder is private."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import zlib
from pathlib import Path

from .. import lasting
from ..compat.jax_compile_cache import cache_installer
from ..steps import writes

MOST_BYTES = 2 << 30


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


class CompileCache:
    """A fault of the disk costs a compilation, and nothing else."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._has_warned = folder, False

    def get(self, key: str) -> bytes | None:
        try:
            stored = (self._folder / key).read_bytes()
            os.utime(self._folder / key)
        except OSError:
            return None
        return stored[4:] if stored[:4] == _checksum(stored[4:]) else None

    def put(self, key: str, data: bytes) -> None:
        partial = self._folder / f"{key}.{threading.get_ident()}.partial"
        try:
            with writes.unguarded():
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                partial.write_bytes(_checksum(data) + data)
                partial.replace(self._folder / key)
            self._evict()
        except OSError as cause:
            with contextlib.suppress(OSError):
                partial.unlink()
            if not self._has_warned:
                self._has_warned = True
                print(f"Warning: can't keep compiled programs over a restart: {cause.strerror}", file=sys.stderr)

    def _evict(self) -> None:
        """The programs that were used longest ago go."""
        held, files = 0, [(file.stat(), file) for file in self._folder.iterdir()]
        for status, file in sorted(files, key=lambda each: -each[0].st_mtime):
            if (held := held + status.st_size) > MOST_BYTES:
                file.unlink(missing_ok=True)


def install() -> None:
    scratch = os.environ.get("TPUKERNEL_SCRATCH")
    if place := lasting.of_rank("compiled") or (scratch and os.path.join(scratch, "compiled")):
        cache = CompileCache(Path(place))
        cache_installer.use(lambda install: install(cache))
