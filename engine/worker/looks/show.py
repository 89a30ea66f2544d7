"""The host's side of `%pxshow`. Of an array that spans hosts, each shard is reduced by one of those that have it."""

from __future__ import annotations

import ast
import collections
import functools
import math
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..frameworks.readiness import Waiter
from ..output.jobs import RANK, origins
from ..shell import Shell
from ..transfer import arrays, global_tensors, names, tensors, trees
from ..transfer.calls import Answer, plain
from ..transfer.parts import Part
from ..transfer.replicas import Box, box_of

try:
    import numpy

    from .reduction import Detail, Statistics, as_reals, chunks
except ModuleNotFoundError as missing:
    raise plain(missing, "`%px %pip install numpy` installs it") from None

MOST_LEAVES = 5000


def _value_of(shell: Shell, expression: str) -> Any:
    """What can be looked up is, so that no index launches. Anything else is the user's own computation."""
    try:
        tree = ast.parse(expression.strip(), "<%pxshow>", "eval")
    except SyntaxError as cause:
        raise plain(ValueError(f"`{expression}` is not an expression: {cause.msg}")) from None
    try:
        return names.look_up(shell.user_ns, tree.body, takes_parts=True)
    except names.ABSENT as absent:
        raise plain(absent) from None
    except SyntaxError:
        pass
    return eval(compile(tree, "<%pxshow>", "eval"), shell.user_ns)


def _as_array(value: Any) -> Any:
    """A `Part`, a NumPy array, or nothing."""
    try:
        value = global_tensors.readable(names.without_wrapper(value))
    except global_tensors.Unreadable as cause:
        raise plain(cause) from None
    if isinstance(value, Part):
        return value
    if arrays.is_jax_array(value) or type(value) is global_tensors.GlobalTensor:
        return Part(value)
    if arrays.is_cpu_tensor(value):
        return tensors.as_numpy(value.dequantize() if value.is_quantized else value)
    if arrays.instance_of(value, "numpy.ma", "MaskedArray") and numpy.ma.is_masked(value):
        raise plain(ValueError("a masked array's hidden values would be counted"), "show its `.compressed()`")
    return numpy.asarray(value) if isinstance(value, numpy.ndarray | numpy.generic) else None


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", part) for name, part in zip(value._fields, value, strict=True)]
    if isinstance(value, list | tuple | collections.deque):
        return [(f"[{index}]", part) for index, part in enumerate(value)]
    if isinstance(value, trees.OPAQUE):
        return []
    if hasattr(sys.modules.get("jax"), "tree_util") or "torch" in sys.modules:
        return trees.parts_of(value)
    return [(f".{name}", part) for name, part in trees.attributes(value).items()]


def _identity(value: Any, array: Any) -> object:
    """What tied weights have in common. A state dict has a tensor for each of their names."""
    if isinstance(array, Part):
        return id(array.array if arrays.is_jax_array(array.array) else value)
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


def _leaves(root: Any) -> Iterator[tuple[str, Any, str | None]]:
    """Each with its path, and the first path to the same array if that is another.

    Flax's modules may share parts, or refer to each other, so each object is entered once.
    """
    waiting, entered, firsts = [("", root)], {}, dict[object, tuple[str, Any, Any]]()
    while waiting:
        path, value = waiting.pop()
        if type(value) is float and math.isnan(value):  # Other plain numbers are mostly settings.
            value = numpy.asarray(value)
        if type(value) in trees.SIMPLE:
            continue
        if (array := _as_array(value)) is not None:
            first = firsts.setdefault(_identity(value, array), (path, value, array))[0]
            yield path, array, first if first != path and math.prod(array.shape) > 1 else None
        elif id(value) not in entered:
            entered[id(value)] = value
            waiting += ((path + step, part) for step, part in reversed(_children(value)))


def _sharding_in_words(sharding: Any) -> str:
    if isinstance(sharding, global_tensors.Sharding):
        return sharding.words
    if hasattr(sharding, "spec") and hasattr(sharding, "mesh"):
        return f"P({', '.join(map(repr, sharding.spec))}) of the mesh {dict(sharding.mesh.shape)}"
    return "On one device" if len(sharding.device_set) == 1 else f"On {len(sharding.device_set)} devices"


@functools.lru_cache(256)
def _readers(sharding: Any, shape: tuple[int, ...], processes: frozenset[int] | None) -> dict[Box, tuple[int, Any]]:
    """Each distinct shard's number, and the device that it is read from."""
    holders: dict[Box, list[Any]] = collections.defaultdict(list)
    for device, index in sharding.devices_indices_map(shape).items():
        is_asked = processes is None or sharding.is_fully_addressable or device.process_index in processes
        is_asked |= device.process_index is None
        holders[box_of(index, shape)] += [device] if is_asked else []
    first = functools.partial(min, key=lambda device: device.id, default=None)
    return {box: (number, first(holders[box])) for number, box in enumerate(sorted(holders))}


class _Leaf:
    def __init__(self, path: str, array: Any, processes: frozenset[int] | None) -> None:
        self._array, self._statistics = array, Statistics()
        self._checksums: dict[int, set[int]] = collections.defaultdict(set)
        self.held: list[Box] = []
        shape, dtype = array.shape, array.dtype
        self.form: dict[str, Any] = {
            "path": path,
            "dtype": tensors.type_name(dtype),
            "shape": shape,
            "copies": 1,
            "spans": False,
        }
        self.form |= {"bytes": math.prod(shape) * dtype.itemsize, "sharding": "In the host's memory"}
        self.parts = [1] * len(shape)
        if isinstance(array, Part):
            self._describe_layout(array, processes)
        elif dtype.kind not in "biufc" and dtype.type.__module__ != "ml_dtypes" and not tensors.holds_bits(dtype):
            self.form["obstacle"] = "not numbers"

    def _describe_layout(self, part: Part, processes: frozenset[int] | None) -> None:
        sharding = part.array.sharding
        self._readers = _readers(sharding, part.array.shape, processes)
        boxes = [placed[0] for placed in map(part.place, self._readers) if placed is not None]
        largest = max((math.prod(stop - start for start, stop in box) for box in boxes), default=0)
        self.parts = [len({box[axis] for box in boxes}) for axis in range(len(part.shape))]
        self.form |= {
            "sharding": _sharding_in_words(sharding),
            "device_bytes": largest * part.dtype.itemsize,
            "copies": len(sharding.device_set) // len(self._readers),
            "spans": not sharding.is_fully_addressable,
            "obstacle": "deleted, or donated to a jitted function" if part.array.is_deleted() else None,
        }

    def _pieces(self) -> Iterator[tuple[int, bool, Box, Any]]:
        """Each with its shard's number, whether this is the copy to read, and its place."""
        if isinstance(self._array, Part):
            for device, shard, box, piece in self._array.pieces():
                number, reader = self._readers[shard]
                yield number, device == reader, box, piece
        elif self._array.size:
            yield 0, True, tuple((0, length) for length in self._array.shape), self._array

    def read(self, detail: Detail | None) -> None:
        statistics, is_compared = self._statistics, self.form["copies"] > 1 or not self.form["spans"]
        for number, is_read, box, piece in self._pieces():
            self.held.append(box)
            checksum, start = 0, tuple(start for start, _ in box)
            if is_read and detail:
                detail.add_corners(piece, start)
            for chunk, origin in chunks(piece, start):
                checksum = zlib.crc32(arrays.bytes_of(chunk), checksum) if is_compared else 0
                if is_read:
                    reals = as_reals(chunk)
                    finite = statistics.add(reals, origin)
                    if detail:
                        detail.add_to_histogram(finite, statistics.min, statistics.max)
                        detail.add_to_heat_map(reals, origin, finite.size == reals.size)
            if is_compared:
                self._checksums[number].add(checksum)

    def as_json(self) -> dict[str, Any]:
        checksums = {number: sorted(each) for number, each in self._checksums.items()}
        return {"form": self.form, "statistics": vars(self._statistics), "checksums": checksums}


def run(shell: Shell, buffers: object, expression: str, processes: list[int] | None, ranks: list[int] | None) -> Answer:
    """`processes` and `ranks` are the targets', unless all hosts are targets."""
    value = _value_of(shell, expression)
    found = list(_leaves(numpy.asarray(value) if isinstance(value, int | float | complex) else value))
    if not found:
        error = TypeError(f"`{expression}` is a {type(value).__name__} that holds no array")
        raise plain(error, "a cell shows any value, and `%pxshow np.array(...)` a list of numbers")
    is_array, waiter, leaves, shown = found[0][0] == "", Waiter(), [], None
    for path, array, same_as in found[:MOST_LEAVES]:
        asked = ranks if isinstance(array, Part) and type(array.array) is global_tensors.GlobalTensor else processes
        leaf, detail = _Leaf(path, array, None if asked is None else frozenset(asked)), None
        leaf.form["same_as"] = same_as
        if is_array and leaf.form.get("obstacle"):
            raise plain(ValueError(f"`{expression}` has no values to show: it is {leaf.form['obstacle']}"))
        if is_array and (leaf.form["spans"] or origins.job().lead):
            detail = Detail(array.shape, leaf.parts, array.dtype.kind in "biu" or "int" in array.dtype.name)
        if not leaf.form.get("obstacle"):
            if isinstance(array, Part):
                waiter.wait(array.array, f"`{expression}{path}`".__str__)
            with numpy.errstate(all="ignore"):
                leaf.read(detail)
        if detail:
            held = {tuple((0, 1) if axis is None else box[axis] for axis in detail.axes) for box in leaf.held}
            shown = {**detail.as_json(), "held": sorted(held)}
        leaves.append(leaf.as_json())
    answer = {"leaves": leaves, "left_out": len(found) - len(leaves), "is_array": is_array, "detail": shown}
    # Equal answers are folded into one, and each host's shards must count even if they equal another's.
    return {**answer, "rank": RANK if any(leaf["form"]["spans"] for leaf in leaves) else None}, ()
