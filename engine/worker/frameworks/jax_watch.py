"""Tells the engine what JAX has set up. It only looks: it never imports JAX or initialises a backend."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..channel import channel
from ..compat.jax_state import backend_reader, distributed_reader

PERIOD = 1.0


def _memory(devices: list[Any]) -> dict[str, int]:
    try:
        stats = [device.memory_stats() for device in devices]
    except RuntimeError:  # The runtime's own errors. The next look may succeed.
        return {}
    if not (stats and all(each and "bytes_limit" in each for each in stats)):
        return {}
    return {
        "device_bytes_used": sum(each["bytes_in_use"] for each in stats),
        "device_bytes_limit": sum(each["bytes_limit"] for each in stats),
    }


def _devices(backend: Any, *, memory: bool) -> dict[str, int]:
    if backend is None:
        return {}
    devices = backend.local_devices()
    return {"process_index": backend.process_index(), "devices": len(devices), **(_memory(devices) if memory else {})}


def _spans_hosts(backend: Any) -> bool:
    return backend is not None and backend.device_count() > backend.local_device_count()


def started_jax() -> Any:
    """The module `jax`, once the user's code has initialised a backend."""
    return sys.modules["jax"] if jax_watch.imported and backend_reader.use(lambda read: read()) else None


class JaxWatch:
    def __init__(self) -> None:
        self.imported = False
        self._sent: dict[str, Any] = {}
        self._lock = threading.Lock()
        self.others: list[Callable[[], bool]] = []

    def also_ask(self, has_joined_hosts: Callable[[], bool]) -> None:
        """The controller must know of another framework's collectives too, for when a host is lost."""
        self.others.append(has_joined_hosts)

    def start(self, jax: ModuleType) -> None:
        self.imported = True
        threading.Thread(target=self._keep_looking, name="tpukernel-jax", daemon=True).start()

    def _keep_looking(self) -> None:
        while True:
            time.sleep(PERIOD)
            self.look(memory=True)

    def look(self, *, memory: bool) -> None:
        facts: dict[str, Any] = {"distributed": any(ask() for ask in self.others)}
        if self.imported:
            facts |= backend_reader.use(lambda read: _devices(read(), memory=memory)) or {}
            # On a TPU, libtpu joins the hosts even without `jax.distributed`.
            spans_hosts = backend_reader.use(lambda read: _spans_hosts(read()))
            facts["distributed"] |= bool(spans_hosts or distributed_reader.use(lambda read: read()))
        with self._lock:
            # A look that began before the last one was sent must not undo it.
            facts["distributed"] = facts["distributed"] or (memory and self._sent.get("distributed", False))
            if {**self._sent, **facts} != self._sent:
                self._sent.update(facts)
                channel.send(0, {"jax": self._sent})


jax_watch = JaxWatch()
