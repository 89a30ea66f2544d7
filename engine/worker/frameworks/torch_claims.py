"""Keeps collectives that differ from ever meeting. Gloo would mix their bytes, or abort the process and its variables.

The first rank to come to a group's next collective writes in the slice's store what it is. No rank waits for another.
"""

from __future__ import annotations

import collections
import contextlib
import sys
from typing import Any

from . import slice_store

# A rank that is further behind than this is not compared.
KEPT = 1024


class Claims:
    """Of one default group and those made from it."""

    def __init__(self, world: str) -> None:
        self._store = sys.modules["torch.distributed"].PrefixStore(f"{world}/claims", slice_store.connect())
        self._counts = collections.Counter[str]()

    def agrees(self, group: Any, key: str, fingerprint: int) -> bool:
        if self._store is None:
            return True
        number, own = self._counts[key], b"%x" % fingerprint
        self._counts[key] += 1
        try:
            is_equal: bool = self._store.compare_set(f"{key}/{number}", "", own) == own
        except RuntimeError:  # Rank 0 has gone, which Gloo will say if it matters.
            self._store = None
            return True
        if number >= KEPT and number % group.size() == group.rank():
            with contextlib.suppress(RuntimeError):
                self._store.delete_key(f"{key}/{number - KEPT}")
        return is_equal
