"""Which cell made an array, so that only those made since the hosts went out of step are suspect."""

from __future__ import annotations

import sys
import weakref
from typing import Any

# By an array's id, the last cell that had ended when it was first seen.
_seen: dict[int, tuple[weakref.ref[Any], int]] = {}


def note(alive: list[Any], last_cell: int) -> None:
    global _seen
    earlier, _seen = _seen, {}
    for array in alive:
        known = earlier.get(id(array))
        _seen[id(array)] = known if known and known[0]() is array else (weakref.ref(array), last_cell)


def made_by(array: Any) -> int:
    """That cell or an earlier one made it."""
    reference, cell = _seen.get(id(array), (None, 0))
    return cell if reference and reference() is array else sys.maxsize
