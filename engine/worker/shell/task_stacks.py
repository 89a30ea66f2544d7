"""The stacks of asyncio's tasks that await, which no thread's stack shows. `engine/src/facts/stack.rs` reads them."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ..steps.places import outwards

HEADING, END = "Task (most recent call first):", "End of tasks"
MOST_TASKS = 100


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    """The outermost frame first."""
    while (frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None)) is not None:
        yield frame
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)


def _main_threads_tasks() -> list[Any]:
    frames = outwards(sys._current_frames().get(threading.main_thread().ident or 0))
    owners = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "_run_once")
    if (asyncio := sys.modules.get("asyncio")) is None:
        return []
    loops = {owner for owner in owners if isinstance(owner, asyncio.AbstractEventLoop)}
    return [task for loop in loops for task in asyncio.all_tasks(loop)]


def dump(descriptor: int) -> None:
    """From another thread, and in the form that `faulthandler` writes."""
    lines = []
    for task in _main_threads_tasks()[:MOST_TASKS]:
        frames = [(frame.f_code, frame.f_lineno) for frame in _awaiting(task.get_coro())]
        places = [f'  File "{code.co_filename}", line {line} in {code.co_name}' for code, line in frames]
        lines += [HEADING, *reversed(places)]
    os.write(descriptor, "\n".join([*lines, END, ""]).encode("utf-8", "replace"))
