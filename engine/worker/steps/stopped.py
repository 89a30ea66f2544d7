"""What a user is left with when a loop has been stopped at a boundary."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from types import FrameType, SimpleNamespace
from typing import Any

from .loops import Loop
from .places import is_users, outwards, place

MOST_SHOWN = 6


class Stopped(SimpleNamespace):
    """The locals of the function whose loop was stopped, and of its callers. A hidden one is named `caller__name`."""

    def __repr__(self) -> str:
        # Printing an array may wait for a device.
        return f"<the stopped function's locals: {', '.join(vars(self))}>"


def is_a_functions(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def function_frames(frame: FrameType, generators: list[FrameType]) -> list[FrameType]:
    """Those whose locals the user would look for, the loop's own last. The loop draws from `generators`."""
    callers = [each for each in outwards(frame.f_back) if is_users(each)]
    return [each for each in [*reversed(callers), *generators, frame] if is_a_functions(each)]


def _locals(frame: FrameType, generators: list[FrameType]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for each in reversed(function_frames(frame, generators)):
        for name, value in each.f_locals.items():
            if found.setdefault(name, value) is not value and each.f_code.co_name.isidentifier():
                found.setdefault(f"{each.f_code.co_name}__{name}", value)
    return found


@contextlib.contextmanager
def as_stopped(frame: FrameType, generators: list[FrameType], namespace: dict[str, Any]) -> Iterator[None]:
    """Meanwhile the namespace is as if the loop had been stopped."""
    earlier = {name: namespace[name] for name in namespace.keys() & {"_stopped"}}
    if kept := _locals(frame, generators):
        namespace["_stopped"] = Stopped(**kept)
    try:
        yield
    finally:
        namespace.pop("_stopped", None)
        namespace.update(earlier)


def stop(frame: FrameType, loop: Loop, generators: list[FrameType], namespace: dict[str, Any]) -> KeyboardInterrupt:
    """Keeps the locals, and returns what to raise."""
    code, variables = frame.f_code, frame.f_locals
    # Counters are the same on all hosts, so the message shows once.
    counters = [f"{name}={variables[name]}" for name in loop.stores if type(variables.get(name)) is int]
    function = f" in {code.co_name}" if is_a_functions(frame) else ""
    message = f"stopped together after a whole pass of the loop at {place(code, loop.line)}{function}"
    if counters:
        message += f", with {', '.join(counters[:MOST_SHOWN])}"
    if kept := _locals(frame, generators):
        namespace["_stopped"] = Stopped(**kept)
        message += ". The function's variables are kept in `_stopped`"
    return KeyboardInterrupt(f"{message}.")
