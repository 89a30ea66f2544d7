"""Signals interrupt the user's code, and never the worker's own. That goes for SIGINT, and for handlers that raise."""

from __future__ import annotations

import functools
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from .compat.python_internals import set_signal_handler

_set_handler, _get_handler = signal.signal, signal.getsignal


class Interrupts:
    def __init__(self) -> None:
        self.armed = False
        # How many times SIGINT has come.
        self.count = 0
        # May take over an interrupt that falls on a frame, and says whether it has.
        self.divert: Callable[[FrameType], bool] | None = None
        # Between jobs, says whether an interrupt that falls on a frame is to be raised there.
        self.breaks_in: Callable[[FrameType], bool] | None = None
        # Is given what a handler raised when no cell was there to take it.
        self.show: Callable[[BaseException], None] = lambda error: None
        # May arrange for an interrupt that falls on a frame to be raised a little later, and says whether it has.
        self.postpone: Callable[[FrameType], bool] | None = None
        # A cell runs inside another, the next SIGINT is meant for such a cell alone, and how many have been.
        self.in_inner = self.meant_for_inner = False
        self.inner_count = 0
        self._main = threading.get_ident()
        self._in_job = False
        self._pending = False
        self._held: BaseException | None = None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.meant_for_inner:
            self.meant_for_inner = False
            if not self.in_inner:
                return
            self.inner_count += 1
        self.count += 1
        if not self.armed:
            self._pending = True
            if self.breaks_in and frame and self.breaks_in(frame):
                raise KeyboardInterrupt
        elif not (frame and any(takes(frame) for takes in (self.postpone, self.divert) if takes)):
            raise KeyboardInterrupt

    def install(self) -> None:
        _set_handler(signal.SIGINT, self._handle)
        signal.signal, signal.getsignal = _set_guarded_handler, _get_guarded_handler
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        """A child runs only the user's code, whichever thread forked it and when."""
        self._main, self._pending, self._held, self.armed = threading.get_ident(), False, None, True

    def arm(self) -> None:
        """Begins a job."""
        # As in a notebook, a handler that one cell installs does not make later cells deaf.
        set_signal_handler(signal.SIGINT, self._handle)
        self._pending, self._in_job = False, True
        self.armed = True

    def drop_pending(self) -> None:
        self._pending = False

    def end_job(self) -> None:
        """Clear `armed` first: calling anything is a chance for a signal."""
        self._in_job = False
        held, self._held = self._held, None
        if held is not None:
            self.show(held)

    def hold(self, error: BaseException) -> None:
        """Takes what a handler raised in the worker's own code."""
        if self._in_job and self._held is None:
            self._held = error
        else:
            self.show(error)

    def defer(self) -> bool:
        """Holds interrupts back, and says whether the caller must `resume` them."""
        if self.armed and threading.get_ident() == self._main:
            self.armed = False
            return True
        return False

    def resume(self) -> None:
        self.armed = True
        if self._pending:
            self._pending = False
            raise KeyboardInterrupt
        if self._held is not None:
            held, self._held = self._held, None
            raise held

    def is_deferring(self) -> bool:
        return not self.armed and threading.get_ident() == self._main

    def let_through(self, work: Callable[[], object]) -> None:
        """Lets a new interrupt stop `work`, which may swallow it, and keeps it for `resume` as well."""
        if not self.is_deferring():
            work()
            return
        count, pending, held = self.count, self._pending, self._held
        try:
            self._pending, self._held, self.armed = False, None, True
            work()
        finally:
            self.armed = False
            self._pending = pending or self.count != count
            if held is not None:
                self._held = held


interrupts = Interrupts()


class _GuardedHandler:
    """A handler of the user's. It runs at once, but what it raises waits until the user's code runs again."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if interrupts.armed:
            self.handler(number, frame)
            return
        try:
            self.handler(number, frame)
        except BaseException as error:
            interrupts.hold(error)


def _unguarded(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _GuardedHandler) else handler


@functools.wraps(_set_handler)
def _set_guarded_handler(signalnum: Any, handler: Any) -> Any:
    return _unguarded(_set_handler(signalnum, _GuardedHandler(handler) if callable(handler) else handler))


@functools.wraps(_get_handler)
def _get_guarded_handler(signalnum: Any) -> Any:
    return _unguarded(_get_handler(signalnum))
