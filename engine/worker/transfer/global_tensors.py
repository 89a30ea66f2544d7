"""A `DTensor`, or a tensor that SPMD has sharded, with as much of a global array's interface as reading one takes.

So pulling, checking and showing treat it as they do JAX's: each host reads its own shards, and none waits for another.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, NamedTuple

from ..compat.torch_xla_runtime import Shards, shard_access
from . import tensors

Box = tuple[tuple[int, int], ...]

# `{devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}`, or with the devices as `<=[2,2]T(1,0)`.
TILES = re.compile(r"\{devices=\[([\d,]+)\](?:([\d,]+)|<=\[([\d,]+)\](?:T\(([\d,]+)\))?)( last_tile_dim_replicate)?\}")


class Unreadable(ValueError):
    """Reading the tensor would take a collective."""


class Device(NamedTuple):
    id: int
    # The slice's rank of its host, where that is known.
    process_index: int | None


class Shard(NamedTuple):
    device: Device
    index: tuple[slice, ...]  # type: ignore[assignment]
    data: Any


def _index(box: Box) -> tuple[slice, ...]:
    return tuple(slice(*edges) for edges in box)


@dataclass(frozen=True)
class Sharding:
    words: str
    boxes: tuple[tuple[Device, Box], ...]
    addressable_devices: frozenset[Device]

    @property
    def device_set(self) -> set[Device]:
        return {device for device, _ in self.boxes}

    @property
    def is_fully_addressable(self) -> bool:
        return len(self.addressable_devices) == len(self.boxes)

    def devices_indices_map(self, shape: object) -> dict[Device, tuple[slice, ...]]:
        return {device: _index(box) for device, box in self.boxes}


class GlobalTensor:
    def __init__(self, tensor: Any, sharding: Sharding, read: Callable[[], dict[int, Any]]) -> None:
        """`read` gives the local shards as CPU tensors, by their devices' ids. They may be padded."""
        self.tensor, self.sharding, self._read = tensor, sharding, read
        self.shape, self.ndim = tuple(tensor.shape), tensor.ndim
        self.is_fully_addressable = sharding.is_fully_addressable
        self.dtype = tensors.as_numpy(sys.modules["torch"].empty(0, dtype=tensor.dtype, device="cpu")).dtype
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    @functools.cached_property
    def addressable_shards(self) -> list[Shard]:
        local, shards = self._read(), []
        for device, box in self.sharding.boxes:
            if device in self.sharding.addressable_devices:
                data, lengths = tensors.as_numpy(local[device.id]), [stop - start for start, stop in box]
                data = data[(*map(slice, lengths), ...)] if all(lengths) else data.reshape(-1)[:0].reshape(lengths)
                shards.append(Shard(device, _index(box), data))
        return shards

    def is_deleted(self) -> bool:
        return False

    def is_ready(self) -> bool:
        return True

    def __array__(self, dtype: object = None, copy: object = None) -> Any:
        whole = sys.modules["numpy"].empty(self.shape, self.dtype)
        for shard in self.addressable_shards:
            whole[(*shard.index, ...)] = shard.data
        return whole


def _piece(edges: tuple[int, int], number: int, count: int) -> tuple[int, int]:
    """Both PyTorch and XLA leave the last pieces short, or empty."""
    start, stop = edges
    length = -((start - stop) // count)
    return min(start + number * length, stop), min(start + (number + 1) * length, stop)


def _device_of(rank: int) -> Device:
    slice_ranks = import_module("..frameworks.torch_steps", __package__).slice_ranks
    return Device(rank, slice_ranks[rank] if rank < len(slice_ranks) else rank)


def sharding_on(mesh: Any, placements: Sequence[Any], shape: tuple[int, ...]) -> Sharding:
    """That of a `DTensor`."""
    kinds, boxes = sys.modules["torch.distributed.tensor"], []
    if odd := [each for each in placements if type(each) not in (kinds.Shard, kinds.Replicate)]:
        raise Unreadable(f"a DTensor that is placed as {odd[0]!r} has no shards to read; use its `full_tensor()`")
    for place, rank in zip(itertools.product(*map(range, mesh.shape)), mesh.mesh.flatten().tolist(), strict=True):
        box = [(0, length) for length in shape]
        for number, count, placement in zip(place, mesh.shape, placements, strict=True):
            if type(placement) is kinds.Shard:
                box[placement.dim] = _piece(box[placement.dim], number, count)
        boxes.append((_device_of(rank), tuple(box)))
    sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)) if mesh.mesh_dim_names else list(mesh.shape)
    own = frozenset(device for device, _ in boxes if device.id == mesh.get_rank())
    return Sharding(f"{list(placements)} of the mesh {sizes}", tuple(boxes), own)


def _with_siblings(sharding: Sharding) -> Sharding:
    """Hosts outside a slice of a mesh, such as `mesh["model"]`, have slices like it. Theirs count as replicas."""
    size, first = sys.modules["torch.distributed"].get_world_size(), min(device.id for device, _ in sharding.boxes)
    boxes: dict[int, Box] = {}
    for start in range(size):
        if start not in boxes:
            boxes |= {device.id - first + start: box for device, box in sharding.boxes}
    is_regular = sorted(boxes) == list(range(size)) and all(boxes[device.id] == box for device, box in sharding.boxes)
    if not is_regular or len(sharding.boxes) == 1:
        return sharding
    return replace(sharding, boxes=tuple((_device_of(rank), boxes[rank]) for rank in range(size)))


def local_of(dtensor: Any) -> Any:
    with sys.modules["torch"].no_grad():
        local = dtensor.to_local()
    return local.wait() if hasattr(local, "wait") else local  # It is a collective's result.


def _of_dtensor(tensor: Any) -> GlobalTensor:
    sharding = _with_siblings(sharding_on(tensor.device_mesh, tensor.placements, tuple(tensor.shape)))

    def read() -> dict[int, Any]:
        local = local_of(tensor).cpu()
        for device, box in sharding.boxes:
            lengths = tuple(stop - start for start, stop in box)
            if device in sharding.addressable_devices and all(lengths) and tuple(local.shape) != lengths:
                raise Unreadable(f"a DTensor has a shard of {tuple(local.shape)} where its placements give {lengths}")
        return {device.id: local for device in sharding.addressable_devices}

    return GlobalTensor(tensor, sharding, read)


def _numbers(text: str) -> list[int]:
    return [int(each) for each in text.split(",")]


def tiles_of(spec: str) -> Any:
    """The devices' ids, with an axis for each of the tensor's and maybe one more for replicas."""
    if (found := TILES.fullmatch(spec)) is None:
        raise Unreadable(f"a tensor with the sharding {spec} has no shards to read")
    (tiles, listed, counted, order, _), numpy = found.groups(), sys.modules["numpy"]
    if listed:
        return numpy.array(_numbers(listed)).reshape(_numbers(tiles))
    ids = numpy.arange(math.prod(_numbers(counted))).reshape(_numbers(counted))
    return (ids.transpose(_numbers(order)) if order else ids).reshape(_numbers(tiles))


def xla_access() -> Shards:
    if (access := shard_access()) is None:
        raise Unreadable("this version of torch_xla does not give a tensor's shards")
    return access


def device_id(name: str) -> int:
    return int(name.rpartition(":")[2])


def _of_xla_tensor(given: Any) -> Any:
    tensor, runtime = getattr(given, "global_tensor", given), import_module("torch_xla.runtime")
    if runtime.is_spmd():
        access = xla_access()
        is_pending, spec = access.are_pending([tensor])[0], access.spec(tensor)
        if is_pending and runtime.process_count() > 1:
            raise Unreadable("an XLA tensor's graph has not run yet; call `torch_xla.sync()` on all hosts first")
        if not is_pending and spec not in ("", "{replicated}", "{unknown}"):
            tiles, boxes = tiles_of(spec), []
            for place in itertools.product(*map(range, tiles.shape)):
                box = map(_piece, ((0, length) for length in tensor.shape), place, tiles.shape)
                boxes.append((Device(int(tiles[place]), None), tuple(box)))
            own = frozenset(Device(device_id(name), None) for name in access.local_devices())
            sharding = Sharding(f"Tiles of {list(tiles.shape)}", tuple(boxes), own)
            return GlobalTensor(given, sharding, lambda: {device_id(at): data for data, at in access.read([tensor])[0]})
    with sys.modules["torch"].no_grad():
        return tensor.cpu()


def is_elsewhere(value: object) -> bool:
    """Whether it is a tensor whose elements are not all in this process's memory."""
    return tensors.is_dtensor(value) or tensors.is_xla_tensor(value)


def readable(value: Any) -> Any:
    """Such a tensor as a `GlobalTensor` or a copy on the CPU. Any other value as it is."""
    if tensors.is_dtensor(value):
        return _of_dtensor(value)
    return _of_xla_tensor(value) if tensors.is_xla_tensor(value) else value
