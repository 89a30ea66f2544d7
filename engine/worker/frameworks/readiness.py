"""Waiting for JAX's arrays. JAX's own wait is deaf to interrupts, and has no end if another host never joins in."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any

SETTING = "TPUKERNEL_READY_TIMEOUT"
DEFAULT_TIMEOUT = 120.0
NOTICE_AFTER = 2.0
LONGEST_PAUSE = 0.02


class NotReady(Exception):
    """An array's computation has not finished."""

    def _render_traceback_(self) -> list[str]:
        return [
            f"\x1b[31mNotReady\x1b[0m: {self}\n"
            "hint: if it waits for a collective that other hosts never launched, launch that on them, or "
            f"`%pxrestart --keep`; if it is only slow, try again, or wait longer with "
            f"`%px %env {SETTING}=SECONDS`"
        ]


def timeout() -> float:
    text = os.environ.get(SETTING, DEFAULT_TIMEOUT)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if seconds >= 0:
        return seconds
    print(f"Warning: {SETTING}={text} is not a number of seconds, so {DEFAULT_TIMEOUT:g} counts.", file=sys.stderr)
    return DEFAULT_TIMEOUT


def shape_and_type(array: Any) -> str:
    from ..transfer.tensors import type_name

    return f"{type_name(array.dtype)}{list(array.shape)}"


def is_pending(array: Any) -> bool:
    """Whether reading it would block. For random keys, ask of their `key_data`."""
    try:
        return not array.is_deleted() and not array.is_ready()
    except (RuntimeError, ValueError):  # Its computation failed. Reading it says how.
        return False


def is_ready_by(array: Any, deadline: float) -> bool:
    """`deadline` is by `time.monotonic`."""
    began = time.monotonic()
    while is_pending(array):
        now = time.monotonic()
        if now >= deadline:
            return False
        time.sleep(min((now - began) / 16, LONGEST_PAUSE))
    return True


class Waiter:
    """Waits for the arrays of one value. It says once what it is waiting for."""

    def __init__(self) -> None:
        self._has_told = False

    def wait(self, array: Any, name: Callable[[], str]) -> None:
        if not is_pending(array):
            return
        began, seconds = time.monotonic(), timeout()
        if is_ready_by(array, began + min(NOTICE_AFTER, seconds)):
            return
        what = f"{name()} ({shape_and_type(array)})"
        if seconds > NOTICE_AFTER and not self._has_told:
            self._has_told = True
            notice = f"Waiting up to {seconds:g} s for {what}, which is still being computed. Interrupt ends the wait."
            print(notice, file=sys.stderr, flush=True)
        if not is_ready_by(array, began + seconds):
            raise NotReady(f"{what} isn't ready after {seconds:g} s")
