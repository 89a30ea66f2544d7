"""Hashing an array's replicas, and looking for NaN in it. It launches nothing, and holds one shard at a time."""

from __future__ import annotations

import collections
import functools
import hashlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import arrays, tensors

# Elements in one step, between which an interrupt is heard.
CHUNK = 1 << 20

# A shard's place: its start and stop in each dimension.
Box = tuple[tuple[int, int], ...]


def short(digest: bytes) -> str:
    return digest[:12].hex()


def box_of(index: tuple[slice | int, ...], shape: tuple[int, ...]) -> Box:
    edges = (slice(edge, edge + 1) if isinstance(edge, int) else edge for edge in index)  # `pmap` gives integers.
    return tuple(edge.indices(length)[:2] for edge, length in zip(edges, shape, strict=True))


def _chunks(array: Any) -> Iterator[Any]:
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    return (flat[start : start + CHUNK] for start in range(0, array.size, CHUNK))


def on_host(data: Any) -> Any:
    """An array keeps the copy that reading it makes, so this reads a new one that shares the device's buffer."""
    if arrays.is_numpy_array(data):  # A `GlobalTensor`'s.
        return data
    alias = sys.modules["jax"].make_array_from_single_device_arrays(data.shape, data.sharding, [data])
    return sys.modules["numpy"].asarray(alias)


class Layout(NamedTuple):
    # A number for each distinct shard, which is the same on every host.
    numbers: dict[Box, int]
    # The shards that several devices have, and those that other hosts have.
    replicated: set[Box]
    elsewhere: set[Box]
    # Hosts whose layouts have the same digest mean the same shard by a number.
    digest: str


@functools.lru_cache(256)
def layout_of(sharding: Any, shape: tuple[int, ...]) -> Layout:
    """An array that lies on one host is taken for a replica of each other host's."""
    boxes = {device: box_of(index, shape) for device, index in sharding.devices_indices_map(shape).items()}
    copies = collections.Counter(boxes.values())
    numbers = {box: number for number, box in enumerate(sorted(copies))}
    if sharding.is_fully_addressable:
        elsewhere, places = set(copies), repr(list(numbers))
    else:
        own = sharding.addressable_devices
        elsewhere = {box for device, box in boxes.items() if device not in own}
        places = repr(sorted((device.id, box) for device, box in boxes.items()))
    replicated = {box for box, count in copies.items() if count > 1}
    return Layout(numbers, replicated, elsewhere, short(hashlib.sha256(places.encode()).digest()))


@dataclass
class Reading:
    """What this host's part of a value holds."""

    # By the shard's number, for the shards that other hosts have too.
    digests: dict[int, str] = field(default_factory=dict)
    devices_differ: bool = False
    has_nan: bool = False
    has_infinity: bool = False

    def look_for_non_finite(self, chunk: Any) -> None:
        numpy, chunk = sys.modules["numpy"], tensors.as_numbers(chunk)
        is_inexact = chunk.dtype.kind in "fc" or "float" in chunk.dtype.name
        if is_inexact and not (self.has_nan and self.has_infinity):
            with numpy.errstate(all="ignore"):
                if not numpy.isfinite(chunk).all():
                    self.has_nan |= bool(numpy.isnan(chunk).any())
                    self.has_infinity |= bool(numpy.isinf(chunk).any())

    def scan(self, array: Any, *, hashing: bool, finite: bool) -> str:
        """Goes through a NumPy array once, and returns its digest."""
        hashed = hashlib.sha256()
        for chunk in _chunks(array):
            if hashing:
                hashed.update(arrays.bytes_of(chunk))
            if finite:
                self.look_for_non_finite(chunk)
        return short(hashed.digest())


def read_numpy(array: Any) -> Reading:
    reading = Reading()
    reading.digests[0] = reading.scan(array, hashing=True, finite=True)
    return reading


def read_shards(array: Any, *, finite: bool, as_replica: bool) -> Reading:
    """The array must be ready. `finite` looks for NaN too, and `as_replica` hashes what other hosts have."""
    layout, reading = layout_of(array.sharding, array.shape), Reading()
    first: dict[Box, str] = {}
    for shard in array.addressable_shards:
        box = box_of(shard.index, array.shape)
        is_compared = as_replica and box in layout.elsewhere
        hashing = is_compared or box in layout.replicated
        if hashing or finite:
            digest = reading.scan(on_host(shard.data), hashing=hashing, finite=finite)
            reading.devices_differ |= first.setdefault(box, digest) != digest
            if is_compared:
                reading.digests[layout.numbers[box]] = first[box]
    return reading
