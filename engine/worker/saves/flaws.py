"""What can be wrong with an autosave, and which older ones are kept for that reason."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from ..transfer import arrays, tensors
from ..transfer.replicas import Reading
from .shards import LARGE
from .write import Taken

KEPT = 2
# Of those from before a flaw that the newest has.
MOST_SPARED = 2
MOST_SEARCHED = 1_000_000


def differing(name: str) -> str:
    return f"the replicas in `{name}` differ"


def in_copies(taken: Taken) -> set[str]:
    """`taken` has copies, of which equal replicas share one."""
    flaws = set()
    for number, name in taken.holders.items():
        shards, reading = taken.shards[number], Reading()
        copies = {id(data): data for data in (shard.read() for shard in shards)}
        if len(copies) > len({shard.box for shard in shards}):
            flaws.add(differing(name))
        for data in copies.values():
            reading.scan(data, hashing=False, finite=True)
        if reading.has_nan:
            flaws.add(f"`{name}` has NaNs")
    return flaws


def holds_other_arrays(value: Any, saved: set[int], namespace: dict[str, Any]) -> bool:
    """For a value that can't be pickled: whether an array would be lost with it, as far as its references show."""
    seen, waiting = {id(namespace), *saved}, [value]
    while waiting and len(seen) < MOST_SEARCHED + len(saved):
        if id(each := waiting.pop()) in seen or issubclass(type(each), type | ModuleType):
            continue
        seen.add(id(each))
        if arrays.is_numpy_array(each):
            if each.nbytes >= LARGE and id(each.base) not in saved:
                return True
        elif hasattr(type(each), "addressable_shards") and arrays.is_jax_array(each):
            if not each.is_deleted():
                return True
        elif tensors.is_tensor(each):
            if tensors.is_parameter(each) or each.numel() * each.element_size() >= LARGE:
                return True
        elif type(each) is FunctionType:
            waiting += each.__closure__ or ()
        elif not (type(each) is dict and "__builtins__" in each):  # A module's globals.
            waiting += gc.get_referents(each)
    return False


def to_keep(saves: Iterable[tuple[str, set[str]]]) -> set[str]:
    """`saves` are names and flaws, the oldest first. Beside the last two, the last before each of their flaws stays."""
    newest_first = list(saves)[::-1]
    spared, remaining = [], set[str]().union(*(flaws for _, flaws in newest_first[:1]))
    for name, flaws in newest_first[1:]:
        if remaining - flaws:
            spared.append(name)
            remaining &= flaws
    # The last before the latest flaw, and the one with the fewest.
    return {name for name, _ in newest_first[:KEPT]} | {*spared[: MOST_SPARED - 1], *spared[-1:]}
