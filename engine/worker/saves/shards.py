"""Writes arrays a shard at a time, each distinct one once. It launches nothing and needs no other host."""

from __future__ import annotations

import functools
import hashlib
import sys
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..transfer import arrays
from ..transfer.replicas import box_of, layout_of, on_host
from .archive import write_array

# An array of one host alone is taken for a copy of rank 0's from this size on, until its hash says otherwise.
LARGE = 1 << 20


class Shard(NamedTuple):
    # The id of its device. NumPy's arrays have none.
    device: int | None
    box: tuple[tuple[int, int], ...]
    size: int
    read: Callable[[], Any]
    # Another device or host may hold the same, so it goes by its hash.
    may_be_a_copy: bool
    # That other host is expected to write it.
    is_anothers: bool
    # By its sharding, other devices have the same.
    is_replica: bool = False


def shards_of(array: Any, rank: int) -> Iterator[Shard]:
    is_large = array.nbytes >= LARGE
    if arrays.is_numpy_array(array):
        box = tuple((0, length) for length in array.shape)
        yield Shard(None, box, array.nbytes, lambda: array, is_large, is_large and rank != 0)
        return
    replicated, is_local = layout_of(array.sharding, array.shape).replicated, array.is_fully_addressable
    for shard in array.addressable_shards:
        box, read = box_of(shard.index, array.shape), functools.partial(on_host, shard.data)
        may_be_a_copy = box in replicated or (is_local and is_large)
        is_anothers = is_large and rank != 0 if is_local else shard.replica_id != 0
        yield Shard(shard.device.id, box, shard.data.nbytes, read, may_be_a_copy, is_anothers, box in replicated)


def digest(data: Any) -> str:
    hashed = hashlib.sha256(f"{data.dtype.str} {data.shape}".encode())
    hashed.update(arrays.bytes_of(data))
    return hashed.hexdigest()[:32]


class Writer:
    """With `is_alone`, the archive gets all that this host needs."""

    def __init__(self, archive: zipfile.ZipFile, rank: int, is_alone: bool, advance: Callable[[int], None]) -> None:
        self._archive, self._rank, self._is_alone, self._advance = archive, rank, is_alone, advance
        self._written: set[str] = set()
        # By name, what it has left to other hosts.
        self.left: dict[str, Shard] = {}

    def write(self, shard: Shard) -> str:
        """Returns its name."""
        data = shard.read()
        name = digest(data) if shard.may_be_a_copy else f"{self._rank}-{len(self._written)}"
        if name in self._written:
            self._advance(shard.size)
        elif shard.is_anothers and not self._is_alone:
            self.left[name] = shard
            self._advance(shard.size)
        else:
            write_array(self._archive, name, data, self._advance)
            self._written.add(name)
            self.left.pop(name, None)
        return name


def least_bytes(shards: list[Shard], is_alone: bool) -> int:
    """What one array's shards take on the disk if its replicas are equal."""
    return sum({shard.box: shard.size for shard in shards if is_alone or not shard.is_anothers}.values())


def copied(shards: list[Shard], shares_memory: bool) -> list[Shard]:
    """One array's shards as they are now, whatever becomes of it. Equal replicas share one copy."""
    numpy, first, copies = sys.modules["numpy"], dict[Any, Any](), []
    for shard in shards:
        data, earlier = shard.read(), first.get(shard.box)
        as_bytes = (numpy.frombuffer(arrays.bytes_of(each), "uint8") for each in (data, earlier))
        if earlier is not None and numpy.array_equal(*as_bytes):
            data = earlier
        elif shares_memory:
            data = data.copy()
        first.setdefault(shard.box, data)
        copies.append(shard._replace(read=functools.partial(numpy.asarray, data)))
    return copies
