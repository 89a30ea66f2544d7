"""The magics that move the notebook's values. Their flags are in `client/src/magics/variables.rs`."""

from __future__ import annotations

import contextlib
import dis
import re
import sys
from collections.abc import Iterator
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from ..errors import CellError, UsageError
from ..remote_calls import caller, send
from ..session import Session
from ..transfer.calls import check_name, ranks_in_words
from ..transfer.pull import pull

UNDEFINED = re.compile(r"NameError\S*: name '(\w+)' is not defined")


@contextlib.contextmanager
def suggesting_push(shell: InteractiveShell) -> Iterator[None]:
    """Adds a hint to a cell's error if the hosts lack a name that the notebook has."""
    try:
        yield
    except CellError as error:
        undefined = dict.fromkeys(UNDEFINED.findall("\n".join(error.traceback)))
        names = [name for name in undefined if name in shell.user_ns and name not in shell.user_ns_hidden]
        if names:
            listed, it = ", ".join(f"`{name}`" for name in names), "it" if len(names) == 1 else "them"
            error.hint = f"the notebook has {listed}; `%pxpush {' '.join(names)}` sends {it} to the hosts"
            error.traceback.append(f"hint: {error.hint}")
        raise


def _is_assigned() -> bool:
    """Whether the line that runs this magic is `name = %magic`."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "run_line_magic":
        frame = frame.f_back
    if frame is None or frame.f_back is None:
        return False
    # Code under `%time` has no source, but its next instruction shows whether the value is only shown or dropped.
    later = (each for each in dis.get_instructions(frame.f_back.f_code) if each.offset > frame.f_back.f_lasti)
    return next(later).opname not in ("POP_TOP", "PRINT_EXPR", "CALL_INTRINSIC_1", "RETURN_VALUE")


def pxpush(
    shell: InteractiveShell,
    local_ns: dict[str, Any],
    session: Session,
    targets: str | None,
    names: list[str],
    sharding: str | None,
    now: bool,
) -> None:
    scope = {**shell.user_ns, **local_ns}
    for name in names:
        check_name(name)
        if name not in scope:
            raise UsageError(f"nothing was pushed: the notebook has no variable `{name}`")
    send(session, {name: scope[name] for name in names}, targets, sharding, now)


def pxpull(
    shell: InteractiveShell,
    local_ns: dict[str, Any],
    session: Session,
    targets: str | None,
    names: list[str],
    force: bool,
    now: bool,
) -> Any:
    values = []
    for name in names:
        value, ranks = pull(caller(session, targets, now), name, force, now)
        if ranks is not None:
            print(f"`{name}` differs between hosts, so it is a list, for ranks {ranks_in_words(ranks)}")
        values.append(value)
    if not _is_assigned():
        shell.push({name: value for name, value in zip(names, values, strict=True) if name.isidentifier()})
    return values[0] if len(values) == 1 else tuple(values)
