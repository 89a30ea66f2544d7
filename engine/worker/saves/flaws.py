"""What can be wrong with an autosave."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from types import FunctionType, ModuleType
from typing import Any

from ..transfer import arrays, tensors
from ..transfer.replicas import Reading
from .shards import LARGE
from .write import Taken

MOST_SEARCHED = 1_000_000


def differing(name: str) -> str:
    return f"the replicas in `{name}` differ"


def _has_overflowed(data: Any) -> bool:
    return bool(data.size > 1 and (data == sys.modules["numpy"].inf).any())


def in_copies(taken: Taken) -> set[str]:
    """`taken` has copies, of which equal replicas share one."""
    flaws, with_nans = set(), Counter[str]()
    for number, name in taken.holders.items():
        shards, reading = taken.shards[number], Reading()
        copies = {id(data): data for data in (shard.read() for shard in shards)}
        if len(copies) > len({shard.box for shard in shards}):
            flaws.add(differing(name))
        for data in copies.values():
            reading.scan(data, hashing=False, finite=True)
        if reading.has_nan:
            with_nans[name] += 1
        # Masks have negative ones, and a best loss may begin as one.
        elif reading.has_infinity and any(_has_overflowed(data) for data in copies.values()):
            flaws.add(f"`{name}` has infinities")
    flaws |= {f"`{name}` has NaNs" for name in with_nans}
    # One array that has them by design must not hide it when the others get them.
    return flaws | {f"`{name}` has NaNs in several arrays" for name, count in with_nans.items() if count > 1}


def holds_other_arrays(value: Any, saved: set[int], namespace: dict[str, Any]) -> bool:
    """For a value that can't be pickled: whether an array would be lost with it, as far as its references show."""
    seen, waiting = {id(namespace), *saved}, [value]
    numpys_bytes = 0
    while waiting and len(seen) < MOST_SEARCHED + len(saved):
        if id(each := waiting.pop()) in seen or issubclass(type(each), type | ModuleType):
            continue
        seen.add(id(each))
        if arrays.is_numpy_array(each):
            numpys_bytes += each.nbytes if id(each.base) not in saved else 0
            if numpys_bytes >= LARGE:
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
