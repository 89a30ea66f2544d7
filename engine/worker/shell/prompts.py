"""`input()`, `getpass()` and `breakpoint()`, answered in the notebook's input box."""

from __future__ import annotations

import os
import sys
import threading
from types import FrameType, ModuleType
from typing import Any

from IPython.core.error import StdinNotImplementedError

from ..channel import channel
from ..frameworks.array_text import without_waiting
from ..import_hooks import after_import
from ..interrupts import interrupts
from ..output import origins, send, streams
from ..waiting import next_message

# What Jupyter's front ends answer for Ctrl-D.
END_OF_FILE = "\x04"


def require_input(what: str) -> None:
    """Raises unless somebody can answer a prompt now. `what` names the thing that would ask."""
    job = origins.job()
    if threading.current_thread() is not threading.main_thread() or channel.forked:
        raise StdinNotImplementedError(f"{what} works only on a cell's main thread")
    if not (job.input and job is origins.current and interrupts.armed):
        rank = "RANK" if os.environ.get("TPUKERNEL_HOSTS") != "1" else "0"
        raise StdinNotImplementedError(
            f"{what} works only while a notebook waits for a cell that is aimed at one rank: `%%px --targets {rank}`"
        )


def ask(prompt: object = "", *, password: bool = False) -> str:
    require_input("getpass()" if password else "input()")
    streams.flush()
    send({"event": {"input": {"prompt": str(prompt), "password": password}}})
    while True:
        _, message, _ = next_message()
        if message.get("input") == END_OF_FILE:
            raise EOFError
        if "input" in message:
            return str(message["input"])


def stop_at(frame: FrameType, header: str | None = None) -> None:
    """Opens IPython's debugger on a running frame."""
    require_input("breakpoint()")
    from IPython.core.debugger import InterruptiblePdb

    if header is not None:
        print(header)
    InterruptiblePdb().set_trace(frame)


def _is_in_a_cell(frame: FrameType | None) -> bool:
    namespace = vars(sys.modules["__main__"])
    while frame is not None and frame.f_globals is not namespace:
        frame = frame.f_back
    return frame is not None


def _end_with_the_cell(pdb: ModuleType) -> None:
    """A debugger that steps past a cell's last line must not go on into IPython and the worker."""
    interaction = without_waiting(pdb.Pdb.interaction)

    def interact_in_cells(debugger: Any, frame: FrameType | None, *rest: Any) -> Any:
        if frame is None or rest[0] is not None or _is_in_a_cell(frame):
            return interaction(debugger, frame, *rest)
        return debugger.set_continue()

    pdb.Pdb.interaction = interact_in_cells


after_import("pdb", _end_with_the_cell)
