"""The private parts of Python's own library that the worker uses."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import os
import threading
from collections.abc import Callable

from .probes import probe

# `signal.signal` without its search for the old handler in an enum, which is a tenth of an empty cell's time.
set_signal_handler: Callable[[int, Callable[..., object]], object] = _signal.signal


def is_a_pools_thread(thread: threading.Thread) -> bool:
    """If Python renames this, such a thread's output only goes to the cell that made the pool."""
    return getattr(getattr(thread, "_target", None), "__module__", None) == "multiprocessing.pool"


@probe("Python", "a forked child that exits does not run its `atexit` functions or wait for its threads")
def exit_steps() -> list[Callable[[], None]]:
    """What a forked child does before it exits. The parent's `atexit` functions are not its to run: JAX's would take
    the host out of its cluster."""
    steps = [threading._shutdown, atexit._run_exitfuncs]  # type: ignore[attr-defined]
    os.register_at_fork(after_in_child=atexit._clear)
    return steps
