"""This host's trace for `%%pxprofile`. A request that comes twice, as after a cut, does its work once."""

from __future__ import annotations

import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from ..frameworks.jax_watch import started_jax
from ..frameworks.readiness import is_ready_by
from ..shell import Shell
from ..transfer.calls import Answer
from ..transfer.sources import scratch
from . import files
from .peeks import Refusal

# A trace is given up after this many looks without a word from its client. Counting them, and not the time, spares it
# when the GIL has kept that word out.
LOOKS, LOOK_SECONDS = 12, 5.0
SETTLE_SECONDS = 60.0

_lock = threading.RLock()
_traces: dict[str, _Trace] = {}


class _Trace:
    def __init__(self, jax: Any, token: str) -> None:
        self.unheard, self.is_discarded = 0, threading.Event()
        self._jax, self._token, self._is_tracing = jax, token, True
        self._written: dict[str, Any] | None = None
        self._folder = Path(tempfile.mkdtemp(prefix="profile-", dir=scratch()))
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # It would slow Python down, and make the trace many times larger.
        options.host_tracer_level = 2  # Older versions default to 1, which leaves a CPU's operations out.
        try:
            jax.profiler.start_trace(str(self._folder), profiler_options=options)
        except Exception as cause:
            shutil.rmtree(self._folder, ignore_errors=True)
            hint = "one trace runs at a time. Wait for the other, or end your own with `jax.profiler.stop_trace()`"
            raise Refusal(f"JAX can't start a trace: {cause}", hint) from None
        self._began = time.monotonic()
        # When this host's last cell ended, unless another has begun.
        self._idle_since: float | None = None
        self._events = {"pre_execute": lambda: self._note(None), "post_execute": lambda: self._note(time.monotonic())}
        for event, callback in self._events.items():
            Shell.instance().events.register(event, callback)
        threading.Thread(target=self._outlive_client, name="tpukernel-profile", daemon=True).start()

    def _note(self, idle_since: float | None) -> None:
        self._idle_since = idle_since

    def _outlive_client(self) -> None:
        while not self.is_discarded.wait(LOOK_SECONDS):
            with _lock:  # Time that went into writing it does not count.
                self.unheard += 1
                if self.unheard > LOOKS:
                    discard(self._token)

    def write(self) -> dict[str, Any]:
        if self._is_tracing:
            now, self._is_tracing = time.monotonic(), False
            times = {"seconds": now - self._began, "since_cell": now - (self._idle_since or now)}
            self._jax.profiler.stop_trace()
            for file in self._folder.rglob("*.xplane.pb"):
                self._written = {"file": files.describe(str(file), file.name), "window": times}
        if self._written is None:
            raise Refusal("JAX wrote no trace", "the cell must not start or stop a trace of its own")
        return self._written

    def end(self) -> None:
        self.is_discarded.set()
        for event, callback in self._events.items():
            Shell.instance().events.unregister(event, callback)
        try:
            if self._is_tracing:
                self._jax.profiler.stop_trace()
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)


def turn(shell: object, buffers: object) -> Answer | None:
    """A cell that does nothing. Once it has run, those ahead of it have too."""
    return None


def start(token: str) -> None:
    jax = started_jax()
    if jax is None:
        hint = "use JAX in an earlier cell. A program that `run --` or `!` starts must take its own trace"
        raise Refusal("JAX has not started", hint)
    with _lock:
        if token not in _traces:
            _traces[token] = _Trace(jax, token)


def renew(token: str) -> None:
    if trace := _traces.get(token):
        trace.unheard = 0


def stop(token: str, settle: bool) -> dict[str, Any]:
    if settle and token in _traces:
        deadline = time.monotonic() + SETTLE_SECONDS
        for array in sys.modules["jax"].live_arrays():
            is_ready_by(array, deadline)
    with _lock:
        if token not in _traces:
            raise Refusal("the trace is gone: Python was restarted, or heard nothing from this client for a minute")
        return _traces[token].write()


def discard(token: str) -> None:
    with _lock:
        if trace := _traces.pop(token, None):
            trace.end()
