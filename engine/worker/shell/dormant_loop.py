"""Stands for the event loop until something imports asyncio, which would add a fifth to a worker's start."""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..channel import channel
from ..import_hooks import after_import

if TYPE_CHECKING:
    from .event_loop import Loop


class DormantLoop:
    def __init__(self) -> None:
        self._loop: Loop | None = None
        # For each cell that began without a loop, from the outermost, what is to be done at its end.
        self._endings: list[Callable[[], None]] = []

    def install(self) -> None:
        after_import("asyncio", lambda _: self._wake())
        # Asked for only once awake, this would find uvloop half imported.
        after_import("uvloop", self._step_aside_in_uvloop)

    def _step_aside_in_uvloop(self, uvloop: Any) -> None:
        if self._loop is not None:
            self._loop.step_aside_in(uvloop, uvloop.Loop)

    def _wake(self) -> None:
        if self._loop is not None or channel.forked:
            return
        self._loop = import_module(".event_loop", __package__).Loop()
        self._loop.let_others_run()
        # If another thread has imported asyncio, the running loop comes with the next cell.
        if self._endings and threading.current_thread() is threading.main_thread():
            self._endings[0] = self._loop.begin_cell()

    @property
    def is_next_job_interrupted(self) -> bool:
        return self._loop is not None and self._loop.is_next_job_interrupted

    def begin_cell(self) -> Callable[[], None]:
        """Returns what to call at the cell's end."""
        if self._loop is not None:
            return self._loop.begin_cell()
        self._endings.append(lambda: None)
        return lambda: self._endings.pop()()

    def __call__(self, cell: Coroutine[Any, Any, Any]) -> Any:
        import_module("asyncio")
        self._wake()
        assert self._loop is not None
        return self._loop(cell)

    def run_until_next_job(self) -> None:
        if self._loop is not None:
            self._loop.run_until_next_job()


loop = DormantLoop()
