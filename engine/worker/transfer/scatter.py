"""The host's side of `%pxpush --sharding`: it says which shards its devices hold, takes those, and makes the arrays."""

from __future__ import annotations

import collections
import math
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from ..channel import Buffer
from ..compat.jax_values import mesh_reader
from ..frameworks.jax_watch import started_jax
from ..output.jobs import RANK
from ..shell import Shell
from . import scatter_tensors
from .calls import Answer, plain
from .pickling import Unpacker
from .replicas import Box, box_of, layout_of

# A push whose notebook has gone is dropped by the next one that comes this much later.
KEPT_SECONDS = 600


@dataclass
class _Arriving:
    shape: tuple[int, ...]
    dtype: Any
    sharding: Any
    # This host's devices for each of its distinct shards.
    devices: dict[Box, list[Any]]
    shards: list[Any] = field(default_factory=list)

    @property
    def boxes(self) -> list[Box]:
        return list(self.devices)

    def take(self, shard: int, buffer: Buffer) -> None:
        """It goes to its devices at once."""
        import jax
        import numpy

        box, devices = list(self.devices.items())[shard]
        data = numpy.frombuffer(buffer, "uint8").view(self.dtype).reshape([stop - start for start, stop in box])
        for device in devices:
            place = jax.sharding.SingleDeviceSharding(device, memory_kind=self.sharding.memory_kind)
            # A CPU device would otherwise keep the whole message alive, and share it with the other devices.
            self.shards.append(jax.device_put(data.copy() if device.platform == "cpu" else data, place))

    def assemble(self) -> Any:
        import jax

        return jax.make_array_from_single_device_arrays(self.shape, self.sharding, self.shards, dtype=self.dtype)


Arriving = _Arriving | scatter_tensors.ArrivingTensor


# By token, each with when it was last heard of.
_pushes: dict[str, tuple[float, list[Arriving]]] = {}


def _refusal(why: str, hint: str | None = None) -> ValueError:
    return plain(ValueError(f"nothing was pushed: {why}"), hint)


def _shardings(jax: Any, shell: Shell, expression: str) -> dict[str, Any]:
    """By their paths in the expression's value. One alone has the empty path."""
    kinds, spec = jax.sharding, jax.sharding.PartitionSpec
    known = {"P": spec, "PartitionSpec": spec, "NamedSharding": kinds.NamedSharding}
    try:
        value = eval(expression.strip(), {**known, **shell.user_ns})
    except Exception as cause:
        hint = "the hosts evaluate it, and one with spaces outside its brackets needs quotes"
        raise _refusal(f"`{expression}` raised {type(cause).__name__}: {cause}", hint) from None
    flat, _ = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda each: isinstance(each, spec))
    shardings = {}
    for path, each in flat or [((), value)]:
        if isinstance(each, spec):
            if (mesh := mesh_reader.use(lambda read: read())) is None:
                hint = "call `jax.set_mesh(mesh)` on the hosts, or give `NamedSharding(mesh, P(...))`"
                raise _refusal(f"`{expression}` is for the current mesh, and the hosts have none", hint)
            try:
                each = kinds.NamedSharding(mesh, each)
            except Exception as cause:  # Not all of JAX's errors here are `ValueError`s.
                raise _refusal(f"`{expression}` does not fit the mesh {dict(mesh.shape)}: {cause}") from None
        if not isinstance(each, kinds.Sharding):
            raise _refusal(f"`{expression}` gives a {type(each).__name__}, not a sharding or a PartitionSpec")
        shardings[jax.tree_util.keystr(path)] = each
    return shardings


def _check_split(name: str, shape: tuple[int, ...], sharding: Any) -> None:
    spec = tuple(getattr(sharding, "spec", ()))
    if len(spec) > len(shape):
        hint = "push it apart, or give a pytree of shardings like the value's"
        raise _refusal(f"`{name}` has the shape {shape}, which has too few axes for P{spec}", hint)
    for axis, (length, along) in enumerate(zip(shape, spec, strict=False)):
        parts = math.prod(sharding.mesh.shape.get(each, 1) for each in (along if type(along) is tuple else [along]))
        if length % parts:
            why = f"axis {axis} of `{name}` has {length} elements, which {along!r} can't split evenly into {parts}"
            raise _refusal(why, f"pad it to {length + -length % parts}, or choose another sharding")


def _sharding_at(shardings: dict[str, Any], name: str, path: str) -> Any:
    """One sharding may stand for a whole branch."""
    for start in (path[:at] for at in range(len(path), -1, -1) if path[at : at + 1] in ("", ".", "[")):
        if start in shardings:
            return shardings[start]
    raise _refusal(f"the pytree of shardings has none for `{name}{path}`")


def _arriving(
    jax: Any, shardings: dict[str, Any], places: list[tuple[str, str]], shape: list[int], dtype: str
) -> _Arriving:
    (name, path), sharding = places[0], _sharding_at(shardings, *places[0])
    for other in places:
        if _sharding_at(shardings, *other) != sharding:
            raise _refusal(f"`{name}{path}` and `{''.join(other)}` are one array with two shardings", "copy it")
    _check_split(name + path, tuple(shape), sharding)
    devices = collections.defaultdict(list)
    try:
        canonical = jax.dtypes.canonicalize_dtype(jax.numpy.dtype(dtype))
        for device, index in sharding.addressable_devices_indices_map(tuple(shape)).items():
            devices[box_of(index, tuple(shape))].append(device)
    except (TypeError, ValueError) as cause:
        raise _refusal(f"`{name}{path}` can't be such an array: {cause}") from None
    return _Arriving(tuple(shape), canonical, sharding, dict(sorted(devices.items())))


def _of_jax(shell: Shell, sharding: str, described: list[Any]) -> tuple[list[Arriving], int]:
    if (jax := started_jax()) is None:
        raise _refusal("JAX has not started on this host", "make the mesh in a %%px cell first")
    shardings = _shardings(jax, shell, sharding)
    return [_arriving(jax, shardings, **each) for each in described], jax.process_index()


def _of_torch(shell: Shell, sharding: str, described: list[Any]) -> tuple[list[Arriving], int]:
    try:
        mesh, placements = scatter_tensors.placing(sharding, shell.user_ns)
        return [scatter_tensors.ArrivingTensor(mesh, placements, **each) for each in described], int(RANK)
    except ValueError as cause:
        raise _refusal(str(cause), scatter_tensors.FORM) from None


def plan(shell: Shell, buffers: list[Buffer], token: str, sharding: str) -> Answer:
    """The buffer lists the arrays. JAX knows which devices are this process's, whatever its rank."""
    for old in [old for old, (heard, _) in _pushes.items() if time.monotonic() > heard + KEPT_SECONDS]:
        del _pushes[old]
    described = Unpacker(buffers, ()).load()
    if len(kinds := {"tensor" in each for each in described}) > 1:
        raise _refusal("no one sharding is for both arrays and tensors", "push them apart")
    arrays, process = (_of_torch if True in kinds else _of_jax)(shell, sharding, described)
    _pushes[token] = time.monotonic(), arrays
    spanning = [each for each in arrays if not each.sharding.is_fully_addressable]
    return {
        "is_torch": True in kinds,
        "process": process,
        "processes": sorted({d.process_index for one in {each.sharding for each in spanning} for d in one.device_set}),
        "layouts": [layout_of(each.sharding, each.shape).digest for each in spanning],
        "dtypes": [each.dtype.name for each in arrays],
        "shards": [each.boxes for each in arrays],
    }, ()


def _known(token: str) -> list[Arriving]:
    if token not in _pushes:
        raise _refusal("this host was restarted in the middle of it", "push again")
    _pushes[token] = time.monotonic(), _pushes[token][1]
    return _pushes[token][1]


def stage(shell: Shell, buffers: list[Buffer], token: str, shards: list[tuple[int, int]]) -> None:
    """Each buffer is a shard: of which array, and which of this host's."""
    arrays = _known(token)
    for (number, shard), buffer in zip(shards, buffers, strict=True):
        arrays[number].take(shard, buffer)
    if on_their_way := [array.shards for array in arrays if isinstance(array, _Arriving)]:
        sys.modules["jax"].block_until_ready(on_their_way)


def assemble(token: str) -> list[Any]:
    arrays = _known(token)
    del _pushes[token]
    return [each.assemble() for each in arrays]


def discard(shell: Shell, buffers: object, token: str) -> None:
    _pushes.pop(token, None)
