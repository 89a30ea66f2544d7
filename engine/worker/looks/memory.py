"""The host's side of `%pxmem`: JAX's live arrays, by what holds them. It waits for no device."""

from __future__ import annotations

import collections
import gc
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from ..compat.ipython_history import history
from ..frameworks.jax_watch import started_jax
from ..frameworks.readiness import is_pending, shape_and_type
from ..shell import Shell
from ..transfer.calls import Answer

TRACEBACK = "the last traceback"
# Objects that are looked into for one variable.
MOST_OBJECTS = 2_000_000
MOST_LISTED, MOST_ALSO, MOST_IN_AN_ERROR = 200, 3, 5

# A device's id, and an address there. Several arrays may share one.
Buffer = tuple[int, int]


@dataclass
class Holder:
    name: str
    kind: str  # As `Kind` in `client/src/memory.rs`.
    arrays: int = 0
    by_device: collections.Counter[int] = field(default_factory=collections.Counter)
    also: list[str] = field(default_factory=list)

    @property
    def device_bytes(self) -> int:
        return max(self.by_device.values(), default=0)

    def as_json(self) -> dict[str, Any]:
        sizes = {"device_bytes": self.device_bytes, "host_bytes": self.by_device.total()}
        return {"name": self.name, "kind": self.kind, "arrays": self.arrays, "also": self.also[:MOST_ALSO], **sizes}


def _buffers(array: Any) -> Iterator[tuple[Buffer, int]]:
    # An array keeps its list of shards. Being its own shard, it would then outlive `del`.
    is_single = len(array.sharding.device_set) == 1
    for data in [array] if is_single else [shard.data for shard in array.addressable_shards]:
        device = next(iter(data.sharding.device_set))
        if data.sharding.memory_kind not in (None, device.default_memory().kind):  # It was offloaded to the host.
            continue
        try:
            address = id(data) if is_pending(data) else data.unsafe_buffer_pointer()
        except (RuntimeError, ValueError):  # Its computation failed, or another thread has donated it.
            address = id(data)
        yield (device.id, address), data.nbytes


class _Census:
    """Gives each buffer to the first holder that leads to it."""

    def __init__(self, jax: Any, shell: Shell) -> None:
        # Arrays come before their shards, which are live arrays too.
        self._arrays = sorted(jax.live_arrays(), key=lambda array: -len(array.sharding.device_set))
        self._buffers = {id(array): dict(_buffers(array)) for array in self._arrays if not array.is_deleted()}
        self._owners: dict[Buffer, Holder] = {}
        self.holders: dict[str, Holder] = {}
        # Through these, everything leads to everything.
        namespaces = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
        self._barren = {id(each) for each in (*namespaces, shell, shell.user_ns, shell.user_ns.get("Out"), self)}

    def _reached(self, root: object) -> list[int]:
        found, seen, waiting = [], set[int](), [root]
        while waiting and len(seen) < MOST_OBJECTS:
            value = waiting.pop()
            if id(value) in seen or id(value) in self._barren or issubclass(type(value), ModuleType | type):
                continue
            seen.add(id(value))
            if id(value) in self._buffers:
                found.append(id(value))
            else:
                waiting += filter(gc.is_tracked, gc.get_referents(value))
        if not found:
            self._barren |= seen
        return found

    def _take(self, holder: Holder, arrays: Iterable[int]) -> None:
        for buffers in map(self._buffers.__getitem__, arrays):
            holder.arrays += any(buffer not in self._owners for buffer in buffers)
            for buffer, size in buffers.items():
                if (owner := self._owners.get(buffer)) is None:
                    self._owners[buffer] = self.holders[holder.name] = holder
                    holder.by_device[buffer[0]] += size
                elif owner is not holder and holder.kind != "other" and holder.name not in owner.also:
                    owner.also.append(holder.name)

    def count(self, name: str, kind: str, root: object) -> None:
        self._take(Holder(name, kind), self._reached(root))

    def holds_what_no_variable_does(self, root: object) -> bool:
        buffers = (buffer for array in self._reached(root) for buffer in self._buffers[array])
        return any(self._owners[buffer].kind == "history" for buffer in buffers)

    def count_the_rest(self) -> None:
        """Such as what a module, a compiled function or a function that is running holds."""
        for array in (array for array in self._arrays if id(array) in self._buffers):
            name = f"no variable: {shape_and_type(array)}"
            self._take(self.holders.get(name) or Holder(name, "other"), [id(array)])

    def largest_first(self) -> list[Holder]:
        return sorted(self.holders.values(), key=lambda holder: -holder.device_bytes)


def _census(jax: Any, shell: Shell) -> _Census:
    census, past = _Census(jax, shell), history()
    of_the_past = past.names() if past else set()
    for name, value in list(shell.user_ns.items()):
        if name not in of_the_past:
            census.count(name, "variable", value)
    if past:
        for name, result in past.results().items():
            census.count(name, "history", result)
        census.count(TRACEBACK, "history", past.errors())
    census.count_the_rest()
    return census


def _let_go(jax: Any, shell: Shell) -> int:
    """Results and tracebacks stay if forgetting them would free nothing. Returns the bytes from before."""
    census = _census(jax, shell)
    if past := history():
        for result in filter(census.holds_what_no_variable_does, past.results().values()):
            past.forget_result(result)
        if census.holds_what_no_variable_does(past.errors()):
            past.forget_errors()
    return sum(holder.by_device.total() for holder in census.holders.values())


def run(shell: Shell, buffers: object, free: bool) -> Answer:
    if (jax := started_jax()) is None:
        return {"holders": [], "devices": []}, ()
    before = _let_go(jax, shell) if free else None
    gc.collect()
    holders = _census(jax, shell).largest_first()
    by_device = sum((holder.by_device for holder in holders), collections.Counter[int]())
    if rest := holders[MOST_LISTED:]:
        smaller = sum((holder.by_device for holder in rest), collections.Counter[int]())
        holders[MOST_LISTED:] = [Holder("all that are smaller", "other", sum(each.arrays for each in rest), smaller)]
    stats = [stats for device in jax.local_devices() if "bytes_limit" in (stats := device.memory_stats() or {})]
    return {
        "holders": [holder.as_json() for holder in holders],
        "devices": [by_device[device.id] for device in jax.local_devices()],
        "runtime": max(((each["bytes_in_use"], each["bytes_limit"]) for each in stats), default=None),
        "freed": None if before is None else max(before - by_device.total(), 0),
    }, ()


def top_of_the_list(shell: Shell) -> list[str]:
    """For an out-of-memory error."""
    jax = started_jax()
    holders = _census(jax, shell).largest_first()[:MOST_IN_AN_ERROR] if jax else []
    if not holders:
        return []
    lines = [f"{holder.device_bytes / 2**20:12,.1f} MiB  {holder.name}" for holder in holders]
    frees = any(holder.kind == "history" for holder in holders)
    more = ", and `%pxmem --free` lets go of old results and the last traceback" if frees else ""
    return ["\n".join(["Of each device's memory, these hold the most:", *lines, f"hint: `%pxmem` lists all{more}"])]
