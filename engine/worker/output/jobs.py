"""Which job a piece of code belongs to, and so where its output goes."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from ..channel import Buffer, channel
from ..compat.python_internals import is_a_pools_thread
from ..import_hooks import after_import

RANK = os.environ.get("TPUKERNEL_RANK", "0")


class Job:
    """One request of the engine's, and what it may do."""

    def __init__(self, number: int, order: dict[str, Any] | None = None) -> None:
        """A cell has an `Order` of `wire/protocol/src/engine.rs`."""
        order = order or {}
        self.number = number
        self.lead = str(order.get("lead", RANK)) == RANK  # This is the lowest targeted rank.
        self.input = bool(order.get("input"))  # Somebody can answer `input()`.
        self.script: tuple[str, str] | None = None  # The name and text of the file that it runs.
        self.out_of_step_since: int | None = order.get("out_of_step_since")
        self._request: str | None = order.get("request")
        self._last_names: dict[bytes, str] = {}

    def shared_name(self, place: bytes, *what: bytes) -> str | None:
        """A new name. It is the same on hosts that have asked for the same things at `place` so far in this cell."""
        if not self._request:
            return None
        import hashlib

        hashed = hashlib.sha256(self._last_names.get(place, self._request).encode())
        for part in (place, *what):
            hashed.update(b"%d " % len(part) + part)
        self._last_names[place] = name = hashed.hexdigest()[:32]
        return name


class Origins:
    """Knows whose output this is. Threads and asyncio tasks keep the job that started them."""

    def __init__(self) -> None:
        self.current = Job(0)
        self._inherited: ContextVar[Job | None] = ContextVar("tpukernel_job", default=None)

    def begin(self, job: Job) -> None:
        self.current = job
        self._inherited.set(job)

    def job(self) -> Job:
        return self._inherited.get() or getattr(threading.current_thread(), "_tpukernel_job", self.current)

    def follow_threads(self) -> None:
        start = threading.Thread.start

        def start_in_job(thread: threading.Thread) -> None:
            # A pool's threads serve whoever comes later.
            if not is_a_pools_thread(thread):
                thread._tpukernel_job = self.job()  # type: ignore[attr-defined]
            start(thread)

        threading.Thread.start = start_in_job  # type: ignore[method-assign,assignment]
        after_import("concurrent.futures.thread", self._follow_executors)

    def _follow_executors(self, module: ModuleType) -> None:
        submit = module.ThreadPoolExecutor.submit

        def submit_in_job(executor: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            job = self.job()

            def run() -> Any:
                self._inherited.set(job)
                return function(*args, **kwargs)

            return submit(executor, run)

        module.ThreadPoolExecutor.submit = submit_in_job


origins = Origins()


def send(message: Any, buffers: Sequence[Buffer] = ()) -> None:
    """Sends a message in the name of the job that this code belongs to."""
    channel.send(origins.job().number, message, buffers)
