"""Errors as text, without IPython. Any method of an exception is the user's code, which may fail or hang."""

from __future__ import annotations

import builtins
import traceback
from types import TracebackType
from typing import TypedDict

# Python 3.10 has none.
GROUP = getattr(builtins, "BaseExceptionGroup", ())


class Failure(TypedDict):
    ename: str
    evalue: str
    traceback: list[str]


def is_ours(link: TracebackType) -> bool:
    return link.tb_frame.f_code.co_filename.startswith("<tpukernel")


def users_part(link: TracebackType | None) -> TracebackType | None:
    """Leaves out the frames by which the worker and IPython came to the user's code."""
    while link is not None and (is_ours(link) or str(link.tb_frame.f_globals.get("__name__")).startswith("IPython.")):
        link = link.tb_next
    return link


def chain(error: BaseException) -> list[BaseException]:
    """The error, and all others that its traceback shows."""
    found, seen = [error], {id(error)}
    for each in found:
        context = None if each.__suppress_context__ else each.__context__
        members = each.exceptions if isinstance(each, GROUP) else ()
        for related in (each.__cause__, context, *members):
            if related is not None and id(related) not in seen:
                seen.add(id(related))
                found.append(related)
    return found


def hide_our_frames(error: BaseException) -> None:
    """Unlinks the worker's frames, such as its signal handler's. The first stays, for IPython to skip."""
    link = error.__traceback__
    while link is not None and link.tb_next is not None:
        # What a trace function raises, as at a boundary, may have the traced frame twice.
        is_repeated = link.tb_next.tb_frame is link.tb_frame and link.tb_next.tb_lasti == link.tb_lasti
        if is_ours(link.tb_next) or is_repeated:
            link.tb_next = link.tb_next.tb_next
        else:
            link = link.tb_next


def message(error: BaseException) -> str:
    try:
        return str(error)
    except (Exception, SystemExit):
        return "<the exception can't be printed>"


def as_python_prints(error: BaseException) -> list[str]:
    lines = traceback.format_exception(type(error), error, users_part(error.__traceback__))
    return "".join(lines).splitlines()


def describe(error: BaseException, lines: list[str] | None = None) -> Failure:
    name, text = str(type(error).__name__), message(error)
    return {"ename": name, "evalue": text, "traceback": lines or [f"{name}: {text}".removesuffix(": ")]}


def describe_from_outside(error: BaseException, text: str) -> Failure:
    """Calls none of the error's methods. `text` stands for its message."""
    name = str(type(error).__name__)
    frames = "".join(traceback.format_tb(users_part(error.__traceback__))).splitlines()
    return {"ename": name, "evalue": text, "traceback": [*frames, f"{name}: {text}"]}


def is_our_message(error: BaseException) -> bool:
    """Showing such an error runs none of the user's code, so it can't hang, and needs no interrupt."""
    is_our_class = type(error).__module__.partition(".")[0] == __package__
    return is_our_class and hasattr(error, "_render_traceback_") and len(chain(error)) == 1
