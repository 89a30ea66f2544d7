"""The worker's own operations. The call `pull.offer` is the function `offer` in `pull.py`."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import Any, TypeVar

from ..channel import Buffer
from ..shell import Failed, Shell

# A JSON value and its buffers.
Answer = tuple[Any, Sequence[Buffer]]
Raised = TypeVar("Raised", bound=BaseException)

CALLS = (
    *("push.lacking", "push.receive", "pull.offer", "pull.fetch", "sync.offer", "sync.deliver"),
    *("pip_files.lacks", "pip_files.receive", "check", "debug"),
    *("scatter.plan", "scatter.stage", "scatter.discard"),
)
# These are in the package `looks`.
LOOKING = ("show", "memory", "files", "profile.turn")
# These are in the package `saves`.
SAVING = (
    *("save.begin", "save.complete", "save.commit", "save.discard"),
    *("restore.listing", "restore.find", "restore.has_kept", "restore.load", "restore.apply", "restore.discard"),
    *("auto.copy", "auto.find", "lend.offer", "lend.plan", "lend.pack", "lend.give", "lend.take", "lend.unpack"),
)


def plain(error: Raised, hint: str | None = None) -> Raised:
    """Makes an error show as its message alone, since it has none of the user's frames."""
    lines = [f"\x1b[31m{type(error).__name__}\x1b[0m: {error}" + (f"\nhint: {hint}" if hint else "")]
    error._render_traceback_ = lambda: lines  # type: ignore[attr-defined]
    return error


def last_error() -> BaseException | None:
    """The last error of the user's code. A push or a pull that fails does not hide it."""
    error = getattr(sys, "last_value", None)
    return getattr(error, "_tpukernel_earlier", error)


def run(shell: Shell, request: dict[str, Any], buffers: list[Buffer]) -> Answer | None:
    try:
        return _dispatch(shell, request, buffers)
    except BaseException as error:
        if not isinstance(error, Failed):
            error._tpukernel_earlier = last_error()  # type: ignore[attr-defined]
        if hasattr(error, "_render_traceback_"):
            # Python keeps the last error, which must not keep the data.
            traceback.clear_frames(error.__traceback__)
            error.__context__ = None
            buffers.clear()
        raise


def _dispatch(shell: Shell, request: dict[str, Any], buffers: list[Buffer]) -> Answer | None:
    if request["name"] not in CALLS + SAVING + LOOKING:
        error = NotImplementedError(f"this host's tpukernel has no operation `{request['name']}`")
        raise plain(error, "use the same version of tpukernel for the notebook and for `tpukernel up`")
    module, _, function = request["name"].partition(".")
    package = "..saves" if request["name"] in SAVING else "..looks" if request["name"] in LOOKING else ""
    operation = getattr(import_module(f"{package}.{module}", __package__), function or "run")
    answer: Answer | None = operation(shell, buffers, **request["arguments"])
    return answer
