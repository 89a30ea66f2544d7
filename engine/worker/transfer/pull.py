"""The host's side of `%pxpull`. It reads only its own shards, so it never waits for another host."""

from __future__ import annotations

import hashlib
import json
import math
import os
import pickle
import sys
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ..channel import Buffer
from ..frameworks.readiness import NotReady, Waiter, shape_and_type
from ..shell import Shell
from . import arrays, global_tensors, names, pickling, replicas, tensors, trees
from .calls import Answer, plain
from .global_tensors import GlobalTensor
from .parts import Part

RANK = os.environ.get("TPUKERNEL_RANK")
# A pickle up to this size comes with the offer.
ENCLOSED = 256 << 10
# A copy that nobody fetches goes once both have passed. One long cell, or many short ones, may be ahead of the fetch.
KEPT_SECONDS = 600
KEPT_CELLS = 100


@dataclass
class _Elements:
    """Of a part of a tensor. They arrive as an array."""

    part: Part


class _Packer(pickling.Packer):
    def __init__(self, name: str, root: Any, limit: int | None, packages: Collection[str]) -> None:
        """The notebook has imported JAX and `packages`, if there are any, so their classes can go as they are."""
        super().__init__()
        self._packages = packages
        self.needs_jax = False
        self._name, self._root, self._limit = name, root, limit
        self._paths: dict[int, str] | None = None
        self._waiter = Waiter()
        # Global arrays and tensors, each with its path if it spans hosts.
        self._found: list[tuple[Any, str | None]] = []
        self.array_bytes = 0
        self.left_out: set[str] = set()
        # The arrays that span hosts: what the notebook is told, and this host's distinct shards.
        self.arrays: dict[str, dict[str, Any]] = {}
        self.shards: dict[str, list[Any]] = {}
        # The parts whose replicas differ between our own devices.
        self._differing: list[str] = []

    def is_too_large(self, more: int) -> bool:
        self.array_bytes += more
        return self._limit is not None and self.array_bytes > self._limit

    def reducer_override(self, value: Any) -> Any:
        if arrays.is_jax_array(value) or type(value) is GlobalTensor:
            return self._reduce_global_array(value)
        if type(value) is Part and type(value.array) is GlobalTensor:
            return tensors.finished, (_Elements(value), False, False)
        if type(value) in (Part, _Elements):
            return self._reduce_part(value if type(value) is Part else value.part)
        if arrays.instance_of(value, "torch.nn.parallel", "DistributedDataParallel"):
            return tensors.itself, (value.module,)  # The notebook has no process group.
        if arrays.instance_of(value, "torch.distributed.fsdp", "FSDPModule"):
            raise ValueError("a model under `fully_shard` needs its process group; its `state_dict()` does not")
        is_known = str(type(value).__module__).partition(".")[0] in self._packages
        reduced = trees.reduce_without_jax(value, set() if is_known else self.left_out)
        self.needs_jax |= is_known and reduced is not None
        return super().reducer_override(value) if is_known or reduced is None else reduced

    def reduce_array(self, array: Any) -> Any:
        if self.is_too_large(array.nbytes):
            return tuple, ()  # The rest is only measured.
        return super().reduce_array(sys.modules["numpy"].asarray(array))

    def elements_of(self, tensor: Any) -> Any:
        return global_tensors.readable(tensor)

    def _name_of(self, array: Any) -> str:
        array = array.tensor if type(array) is GlobalTensor else array
        if self._paths is None:
            self._paths = trees.paths_of_arrays(self._root)
        return f"`{self._name}{self._paths.get(id(array), f' (number {len(self.arrays)})')}`"

    def _reduce_global_array(self, value: Any) -> Any:
        if value.is_deleted():
            raise ValueError(f"{self._name_of(value)} has been deleted, or donated to a jitted function")
        array = arrays.without_key_type(value)
        self._waiter.wait(array, lambda: self._name_of(value))
        if array.is_fully_addressable:
            self._found.append((value, None))
            return self.reduce_array(array)
        self.is_too_large(array.nbytes)
        # Hosts know that they mean the same array by where it is, since dicts may have different orders.
        path = f"{self._name_of(value)} of {shape_and_type(array)}"
        path += f" ({len(self.arrays)})" if path in self.arrays else ""
        self._found.append((value, path))
        shards: dict[replicas.Box, Any] = {}
        for shard in array.addressable_shards:
            shards.setdefault(replicas.box_of(shard.index, array.shape), shard.data)
        self.arrays[path] = {"shape": array.shape, "itemsize": array.dtype.itemsize, "shards": list(shards)}
        self.shards[path] = list(shards.values())
        return pickling.spanning, (path, array.dtype)

    def _reduce_part(self, part: Part) -> Any:
        array, path = part.array, f"`{self._name}` of {shape_and_type(part)}"
        if array.is_deleted():
            raise ValueError("its array has been deleted, or donated to a jitted function")
        self._waiter.wait(array, lambda: f"`{self._name}`")
        if self.is_too_large(math.prod(part.shape) * part.dtype.itemsize):
            return tuple, ()
        layout, pieces, digests = replicas.layout_of(array.sharding, array.shape), {}, dict[int, str]()
        for _, shard, box, piece in part.pieces():
            if box not in pieces:
                pieces[box] = piece.copy()  # A view would keep its whole shard.
            if shard in layout.replicated:
                digest = replicas.Reading().scan(piece, hashing=True, finite=False)
                if digests.setdefault(layout.numbers[shard], digest) != digest:
                    self._differing = [path]
        if array.is_fully_addressable:
            return super().reduce_array(part.assembled(pieces))
        self.arrays[path] = {"shape": part.shape, "itemsize": part.dtype.itemsize, "shards": list(pieces)}
        self.arrays[path]["digests"], self.shards[path] = digests, list(pieces.values())
        return pickling.spanning, (path, part.dtype)

    def compare_replicas(self) -> list[str]:
        """Adds the digests that the notebook compares, and returns the arrays that differ between our own devices."""
        differing = self._differing
        for value, path in self._found:
            reading = replicas.read_shards(arrays.without_key_type(value), finite=False, as_replica=path is not None)
            if path is not None:
                self.arrays[path]["digests"] = reading.digests
            if reading.devices_differ:
                differing.append(path or self._name_of(value))
        return differing


@dataclass
class _Offered:
    pieces: dict[str, Buffer]
    shards: dict[str, list[Any]]
    is_copy: bool
    asked_at: float = field(default_factory=time.monotonic)
    cells_since: int = 0


# What may still be fetched, by token.
_held: dict[str, _Offered] = {}


def _let_go(*_: object) -> None:
    """A cell could change what is not a copy, and needs its memory back."""
    for token, offered in list(_held.items()):
        offered.cells_since += 1
        is_abandoned = offered.cells_since > KEPT_CELLS and time.monotonic() - offered.asked_at > KEPT_SECONDS
        if is_abandoned or not offered.is_copy:
            del _held[token]


def _hold(shell: Shell, token: str, pieces: dict[str, Buffer], shards: dict[str, list[Any]], copy: bool) -> None:
    if copy:
        pieces = {digest: bytes(piece) for digest, piece in pieces.items()}
        shards = {path: [sys.modules["numpy"].array(shard) for shard in own] for path, own in shards.items()}
    _held[token] = _Offered(pieces, shards, copy)
    if _let_go not in shell.events.callbacks["pre_execute"]:
        shell.events.register("pre_execute", _let_go)


def offer(
    shell: Shell, buffers: object, name: str, token: str, limit: int | None, copy: bool, packages: list[str]
) -> Answer:
    try:
        value = names.find(shell, name, "pull")
    except names.ABSENT as absent:
        raise plain(absent) from None
    packer = _Packer(name, value, limit, set(packages))
    try:
        packer.dump(value)
        is_too_large = limit is not None and max(packer.size, packer.array_bytes) > limit
        differing = [] if is_too_large else packer.compare_replicas()
    except NotReady:
        raise
    except Exception as cause:
        if packer.needs_jax:
            return {"size": 0, "needs_jax": True, "failed": True}, ()
        error = pickle.PicklingError(f"can't pull `{name}`: {cause}")
        raise plain(error, "pull the parts of it that are data") from None
    pieces = [*packer.stream, *packer.buffers]
    size = packer.size
    if is_too_large:
        return {"size": max(size, packer.array_bytes), "needs_jax": packer.needs_jax}, ()
    digests = [hashlib.sha256(piece).hexdigest() for piece in pieces]
    is_held = size > ENCLOSED or bool(packer.arrays)
    if is_held:
        _hold(shell, token, dict(zip(digests, pieces, strict=True)), packer.shards, copy)
    return {
        "size": size,
        "held": is_held,
        "needs_jax": packer.needs_jax,
        "python": packer.python,
        "stream": len(packer.stream),
        "pieces": [[digest, len(piece)] for digest, piece in zip(digests, pieces, strict=True)],
        "arrays": packer.arrays,
        "devices_differ": differing,
        "left_out": sorted(packer.left_out),
    }, () if size > ENCLOSED else pieces


def fetch(shell: Shell, buffers: list[Buffer], token: str, last: bool) -> Answer:
    """Sends this host's part of a plan: ranges of pieces, and of shards."""
    wanted = json.loads(bytes(buffers[0])).get(RANK or "", [])
    held = _held.pop(token, None) if last else _held.get(token)
    if held is None:
        return "gone" if wanted else "sent", ()
    held.asked_at, held.cells_since = time.monotonic(), 0
    pieces, shards = held.pieces, held.shards
    for item, _, _ in wanted:
        if not isinstance(item, str) and arrays.is_jax_array(shards[item[0]][item[1]]):
            shards[item[0]][item[1]].copy_to_host_async()

    def data(item: Any) -> memoryview:
        return memoryview(pieces[item]) if isinstance(item, str) else arrays.bytes_of(shards[item[0]][item[1]])

    return "sent", [data(item)[start:stop] for item, start, stop in wanted]
