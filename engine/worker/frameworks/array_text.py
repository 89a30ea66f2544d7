"""Showing a value never hangs on an array in it, however deep that lies. What the user's own code prints is as ever."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

from ..compat import jax_printing
from .readiness import NotReady, Waiter, is_ready_by, shape_and_type

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# In seconds. An editor does not wait long for its answer.
GLANCE = 0.5

# While a value is being shown, it says whether an array may be read.
_may_read: ContextVar[Callable[[Any], bool] | None] = ContextVar("tpukernel_may_read", default=None)
_is_glancing = ContextVar("tpukernel_is_glancing", default=False)


def is_glancing() -> bool:
    """Whether the text is for an editor, a traceback or the debugger, which one host may make alone."""
    return _is_glancing.get()


def _stand_in(array: Any) -> str | None:
    may_read = _may_read.get()
    # JAX shows no elements of an array that has shards on other hosts only.
    if may_read is None or not (array.is_fully_addressable or array.is_fully_replicated) or may_read(array):
        return None
    return f"<{shape_and_type(array)} array that isn't ready>"


def install(jax: ModuleType) -> None:
    jax_printing.intercept(_stand_in)


def without_waiting(show: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """In `show`, the text of an array that is pending says so."""

    @functools.wraps(show)
    def show_at_once(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        deadline = time.monotonic() + GLANCE
        before, was_glancing = _may_read.set(lambda array: is_ready_by(array, deadline)), _is_glancing.set(True)
        try:
            return show(*args, **kwargs)
        finally:
            _may_read.reset(before)
            _is_glancing.reset(was_glancing)

    return show_at_once


def when_ready(show: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`show` waits for each array that it turns into text, and raises `NotReady` if one stays pending."""

    @functools.wraps(show)
    def show_when_ready(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if _may_read.get() is not None:
            return show(*args, **kwargs)
        waiter, failures = Waiter(), list[NotReady]()

        def may_read(array: Any) -> bool:
            try:
                if not failures:
                    waiter.wait(array, lambda: "an array to show")
            except NotReady as failure:  # IPython would swallow it.
                failures.append(failure)
            return not failures

        before = _may_read.set(may_read)
        try:
            shown = show(*args, **kwargs)
        finally:
            _may_read.reset(before)
        if failures:
            raise failures.pop().with_traceback(None)
        return shown

    return show_when_ready
