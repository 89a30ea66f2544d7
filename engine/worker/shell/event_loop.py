"""The asyncio loop. As in ipykernel, every cell finds it running, and its tasks go on while a cell awaits and between
cells. Unlike there, `asyncio.run` works too."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import select
import selectors
from collections.abc import Callable, Coroutine
from types import FrameType
from typing import Any

from ..channel import channel
from ..compat.asyncio_loops import Internals, internals
from ..interrupts import interrupts
from ..steps.places import outwards


def _interrupt() -> None:
    raise KeyboardInterrupt


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_asyncios(frame: FrameType) -> bool:
    """A task's own wait, as for a child process, is not."""
    if _module(frame) == "selectors":
        return not any(_module(each) == "asyncio.events" for each in outwards(frame))
    return _module(frame).startswith(("asyncio.", "nest_asyncio"))


def _run_interruptibly(loop: asyncio.AbstractEventLoop, task: asyncio.Task[Any]) -> Any:
    """An exception in the middle of asyncio's own code can lose a task for ever, so there an interrupt takes a turn."""
    turns: list[asyncio.Handle] = []

    def divert(frame: FrameType) -> bool:
        if turns or not _is_asyncios(frame):
            return False
        turns.append(loop.call_soon_threadsafe(_interrupt))
        return True

    outer, interrupts.divert = interrupts.divert, divert
    try:
        result = loop.run_until_complete(task)
    finally:
        interrupts.divert = outer
        for turn in turns:
            turn.cancel()
    if turns:
        raise KeyboardInterrupt
    return result


class Loop:
    def __init__(self) -> None:
        self._open()
        # The job that comes next was interrupted while a task kept it waiting.
        self.is_next_job_interrupted = False

    def _open(self) -> None:
        selector: Any = selectors.DefaultSelector()
        self._loop = asyncio.SelectorEventLoop(selector)
        # It is readable when the loop has something to do.
        self._news: int = selector.fileno()

    def let_others_run(self) -> None:
        """Each way to run a loop refuses to while one is running, so ours then steps aside."""
        self.step_aside_in(asyncio, asyncio.runners, asyncio.BaseEventLoop, getattr(asyncio, "Runner", None))
        set_event_loop = asyncio.set_event_loop

        @functools.wraps(set_event_loop)
        def set_own_loop(own: asyncio.AbstractEventLoop | None) -> None:
            """The rest of the cell is to get that one."""
            set_event_loop(own)
            private, is_another = internals(), own is not None and own is not self._loop
            if private and is_another and private.running_loop() is self._loop and not self._loop.is_running():
                private.set_running_loop(None)

        asyncio.set_event_loop = set_own_loop  # type: ignore[assignment]

    def step_aside_in(self, *owners: Any) -> None:
        for owner in owners:
            is_a_runner = getattr(owner, "__name__", "") == "Runner"
            for name in ("run", "close") if is_a_runner else ("run", "run_until_complete", "run_forever"):
                if hasattr(owner, name) and (private := internals()) is not None:
                    setattr(owner, name, self._stepping_aside(getattr(owner, name), private))

    def _stepping_aside(self, run: Callable[..., Any], private: Internals) -> Callable[..., Any]:
        @functools.wraps(run)
        def run_aside(*args: Any, **kwargs: Any) -> Any:
            if private.running_loop() is not self._loop:
                return run(*args, **kwargs)
            awaited = None
            if run.__name__ == "run_until_complete" and len(args) == 2 and args[0] is self._loop:
                args = (self._loop, awaited := asyncio.ensure_future(args[1], loop=self._loop))
            outer, interrupts.divert = interrupts.divert, interrupts.divert if not self._loop.is_running() else None
            try:
                with private.suspended(self._loop):
                    return run(*args, **kwargs)
            finally:
                interrupts.divert = outer
                # After an interrupt it must not go on between cells.
                if awaited is not None:
                    awaited.cancel()

        return run_aside

    def begin_cell(self) -> Callable[[], None]:
        """Returns what to call at the cell's end."""
        if self._loop.is_closed():
            with contextlib.suppress(OSError):  # A cell that awaits then fails, and others go on.
                self._open()
        if (private := internals()) is None or private.running_loop() is not None:
            return lambda: None
        private.set_running_loop(self._loop)
        return lambda: private.set_running_loop(None)

    def __call__(self, cell: Coroutine[Any, Any, Any]) -> Any:
        asyncio.set_event_loop(self._loop)
        task = self._loop.create_task(cell)
        try:
            return _run_interruptibly(self._loop, task)
        except KeyboardInterrupt:
            # It came while the cell was waiting. The cell must not go on by itself later.
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                # asyncio would wait for ever for a task that the interrupt itself has ended.
                if not (task.done() and isinstance(task.exception(), KeyboardInterrupt)):
                    self._loop.run_until_complete(task)
            raise KeyboardInterrupt from None

    def _break_into_task(self, frame: FrameType) -> bool:
        """A task that blocks keeps the next cell from starting, so that cell's interrupt is for both."""
        is_job_waiting = bool(select.select([channel.socket], [], [], 0)[0])
        self.is_next_job_interrupted |= is_job_waiting
        return is_job_waiting and not (_is_asyncios(frame) or frame.f_code.co_filename.startswith("<tpukernel"))

    def _sleeps_until_next_job(self) -> bool:
        """Starting and stopping a loop with nothing to do would be a tenth of an empty cell's time."""
        if (private := internals()) is None or private.has_callbacks(self._loop):
            return False
        waiting = select.poll()
        waiting.register(self._news, select.POLLIN)
        waiting.register(channel.socket, select.POLLIN)
        return all(descriptor != self._news for descriptor, _ in waiting.poll())

    def run_until_next_job(self) -> None:
        self.is_next_job_interrupted = False
        if self._loop.is_closed() or channel.has_unread() or self._sleeps_until_next_job():
            return
        self._loop.add_reader(channel.socket, self._loop.stop)
        interrupts.breaks_in = self._break_into_task
        try:
            while True:
                try:
                    return self._loop.run_forever()
                except (SystemExit, KeyboardInterrupt):  # One task's `sys.exit()` must end nothing else.
                    if channel.forked:
                        raise
        finally:
            interrupts.breaks_in = None
            if not channel.forked:
                self._loop.remove_reader(channel.socket)
