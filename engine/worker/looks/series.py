"""One variable's values over a loop's steps, in a bounded number of bins that keep their extremes."""

from __future__ import annotations

import collections
import math
import sys
import threading
import time
from typing import Any

from ..transfer import arrays

MOST_BINS = 256
# Values that may wait for a device at once.
MOST_PENDING = 100_000
# Numbers go into bins in batches, which is far cheaper than one by one. The loop's thread does it past this many.
MOST_UNBINNED = 1000


class Series:
    """The loop's thread calls `note`, which never waits for a device. Another reads the device's values."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.problem: str | None = None
        self.is_seen = False
        # The last time at which a device was found at work on a value, and the steps that it has reached since.
        self.unfinished_at, self.steps_reached = -math.inf, 0
        self._lock = threading.Lock()
        self._reading = threading.Lock()
        self._shift = 0
        # The count, least, sum and greatest of the finite values.
        self._bins: dict[int, list[float]] = {}
        self._bad: set[int] = set()
        self._first_bad: int | None = None
        self._last: tuple[int, float] = -1, math.nan
        self._missed = 0
        self._pending: collections.deque[tuple[int, Any]] = collections.deque()
        self._unbinned: collections.deque[tuple[int, float]] = collections.deque()
        self._device_type: type | None = None

    def note(self, step: int, value: Any) -> None:
        kind, self.is_seen = type(value), True
        if kind is float:
            self._unbinned.append((step, value))
            if len(self._unbinned) > MOST_UNBINNED:
                self._bin()
        elif kind is not self._device_type:
            self._note_other(step, value)
        elif value.shape and value.size != 1:
            self.problem = f"`{self.name}` has the shape {value.shape}, and only single numbers are drawn"
        elif len(self._pending) < MOST_PENDING:
            self._pending.append((step, value))
        else:
            self._missed += 1

    def _note_other(self, step: int, value: Any) -> None:
        if isinstance(value, getattr(getattr(sys.modules.get("jax"), "core", None), "Tracer", ())):
            self.is_seen = False  # The loop is being compiled.
        elif arrays.is_jax_array(value):
            self._device_type = type(value)
            self.note(step, value)
        elif hasattr(type(value), "__jax_array__"):
            self.note(step, value.__jax_array__())
        elif isinstance(value, int | float):
            self.note(step, float(value))
        elif type(value).__module__ in ("numpy", "ml_dtypes") or arrays.is_cpu_tensor(value):
            self.note(step, float(value.item()))
        elif value is not None:
            self.problem = f"`{self.name}` is a {type(value).__name__}, and only single numbers are drawn"

    def _bin(self) -> None:
        with self._lock:
            take, is_finite, last = self._unbinned.popleft, math.isfinite, self._last
            for _ in range(len(self._unbinned)):
                step, value = noted = take()
                while (number := step >> self._shift) >= MOST_BINS:
                    self._halve()
                if step >= last[0]:
                    self._last = last = noted
                if not is_finite(value):
                    self._bad.add(number)
                    self._first_bad = step if self._first_bad is None else min(step, self._first_bad)
                elif (known := self._bins.get(number)) is None:
                    self._bins[number] = [1, value, value, value]
                else:
                    known[0] += 1
                    known[2] += value
                    if value < known[1]:
                        known[1] = value
                    elif value > known[3]:
                        known[3] = value

    def _halve(self) -> None:
        wider: dict[int, list[float]] = {}
        for number, (count, least, total, most) in self._bins.items():
            known = wider.get(number >> 1, [0, least, 0.0, most])
            wider[number >> 1] = [known[0] + count, min(known[1], least), known[2] + total, max(known[3], most)]
        self._shift, self._bins, self._bad = self._shift + 1, wider, {number >> 1 for number in self._bad}

    def read_ready(self) -> bool:
        """Takes the values that their devices have finished, and says whether that was all."""
        with self._reading:
            pending, keep = self._pending, self._unbinned.append
            as_array: Any = getattr(sys.modules.get("numpy"), "asarray", None)
            try:
                for _ in range(len(pending)):
                    step, array = pending[0]
                    self.steps_reached = step + 1
                    try:
                        if not array.is_ready():
                            self.unfinished_at = time.monotonic()
                            return False
                        keep((step, float(as_array(array).item())))
                    except Exception:  # Another thread may donate it at any moment, with errors of many kinds.
                        self._missed += 1
                    pending.popleft()
            finally:
                self._bin()
        return True

    def has_changed(self) -> bool:
        self._bin()
        with self._lock:
            return len({extreme for known in self._bins.values() for extreme in (known[1], known[3])}) > 1

    def give_up(self) -> None:
        with self._reading:
            self._missed += len(self._pending)
            self._pending.clear()

    def as_json(self) -> dict[str, Any]:
        self._bin()
        with self._lock:
            # A sum may have overflowed.
            bins = [
                (number, count, least, min(max(total / count, least), most), most)
                for number, (count, least, total, most) in sorted(self._bins.items())
            ]
            last = self._last[1] if math.isfinite(self._last[1]) else None
            shared = {"name": self.name, "shift": self._shift, "missed": self._missed, "last": last}
            return {**shared, "bins": bins, "bad": sorted(self._bad), "first_bad": self._first_bad}
