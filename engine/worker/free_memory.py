"""How much memory this host could still take, counted as in `src/facts/memory.rs`."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path

# The files with the control group's limit and its use, which the engine has found.
cgroup: list[str] = []


def _fields(file: str) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, Path(file).read_text().splitlines())}


def available() -> float:
    free = math.inf
    # Only Linux tells, and a group may have no limit.
    with contextlib.suppress(OSError, ValueError, KeyError):
        free = 1024 * _fields("/proc/meminfo")["MemAvailable:"]
        limit, stat = cgroup
        use = _fields(stat)
        used = (use["anon"] if "anon" in use else use["rss"]) + use.get("shmem", 0)
        free = max(0, min(free, int(Path(limit).read_text()) - used))
    return free
