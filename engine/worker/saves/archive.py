"""One host's file: a ZIP archive without compression, which `numpy.load` opens. ZIP has a checksum for each member."""

from __future__ import annotations

import contextlib
import json
import sys
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

from ..transfer.arrays import bytes_of
from ..transfer.tensors import holds_bits
from . import format
from .storage import Folder

# Between pieces an interrupt is heard. One stays in the processor's cache from its checksum to its copy.
PIECE = 256 << 10
USER_DEFINED = 2


class Damaged(Exception):
    """A file of a save is missing, or is not as it was written."""


def _described(dtype: Any) -> Any:
    """What NumPy's format can't name, such as bfloat16 or fields out of order, is bytes of its width there."""
    with contextlib.suppress(ValueError):
        if dtype.isbuiltin != USER_DEFINED and not holds_bits(dtype) and str(dtype).isascii():
            return sys.modules["numpy"].lib.format.dtype_to_descr(dtype)
    return f"|V{dtype.itemsize}"


def write_array(archive: zipfile.ZipFile, name: str, array: Any, advance: Callable[[int], None]) -> None:
    npy, described = sys.modules["numpy"].lib.format, _described(array.dtype)
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        npy.write_array_header_2_0(member, {"descr": described, "fortran_order": False, "shape": array.shape})
        data = bytes_of(array)
        for start in range(0, len(data), PIECE):
            advance(member.write(data[start : start + PIECE]))


class Archives(contextlib.ExitStack):
    """Reads a save. Other hosts' archives are opened only until what is looked for is found."""

    def __init__(self, folder: Folder, rank: int, hosts: int) -> None:
        super().__init__()
        late = format.archive(rank, late=True)
        others = [format.archive(other) for other in range(hosts) if other != rank]
        with self._reading(folder):
            self._unopened = [*reversed(others), *({late} & folder.files().keys()), format.archive(rank)]
        self._folder, self._members = folder, dict[str, zipfile.ZipFile]()

    @contextlib.contextmanager
    def _reading(self, file: object) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, ValueError, SyntaxError, RuntimeError, zipfile.BadZipFile) as cause:
            raise Damaged(f"can't read {file}: {cause}") from None

    def _find(self, member: str) -> zipfile.ZipFile | None:
        while member not in self._members and self._unopened:
            with self._reading(path := f"{self._folder}/{self._unopened[-1]}"):
                archive = zipfile.ZipFile(self.enter_context(self._folder.open(self._unopened.pop())))
                archive.filename = path
            for name in archive.namelist():
                self._members.setdefault(name, archive)
        return self._members.get(member)

    def has_array(self, name: str) -> bool:
        return self._find(f"{name}.npy") is not None

    @contextlib.contextmanager
    def open(self, member: str) -> Iterator[Any]:
        if (archive := self._find(member)) is None:
            raise Damaged(f"no file of the save has `{member}`")
        with self._reading(archive.filename), archive.open(member) as file:
            yield file

    def read(self, member: str) -> bytes:
        with self.open(member) as file:
            return bytes(file.read())

    def index(self) -> dict[str, Any]:
        return dict(json.loads(self.read(format.INDEX)))

    def read_array(self, name: str, shape: list[int], dtype: Any, advance: Callable[[int], None]) -> Any:
        import numpy

        array = numpy.empty(shape, dtype)
        self.read_into(name, bytes_of(array), advance)
        return array

    def read_into(self, name: str, data: memoryview, advance: Callable[[int], None]) -> None:
        with self.open(f"{name}.npy") as file:
            file.read(8)  # The magic string and the version.
            file.read(int.from_bytes(file.read(4), "little"))
            for start in range(0, len(data), PIECE):
                piece = data[start : start + PIECE]
                piece[:] = file.read(len(piece))
                advance(len(piece))
            if file.read(1):
                raise ValueError(f"`{name}` is longer than its array")
