"""Writes the variables for `%pxrestart --keep`, on a thread of its own, because the main one may hang."""

from __future__ import annotations

import sys
import threading
from typing import Any

from ..channel import channel
from ..frameworks import readiness
from ..shell import Shell
from ..steps import writes
from ..steps.launches import recorder

# For results that may wait for a collective which no other host will launch.
SHORT_PATIENCE = 3.0

_alone = threading.Lock()
# Set once the kept variables are this Python's own, and no earlier one's.
_has_kept = threading.Event()


def _progress() -> object:
    """It changes if the main thread goes on with a cell."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return frame, frame.f_lasti, [mesh.count for mesh in list(recorder.meshes.values())]


def _keep(
    shell: Shell,
    question: int,
    is_stuck: bool,
    may_hang: bool,
    yes: bool,
    is_lending: bool,
    out_of_step_since: int | None,
) -> str | None:
    """Returns why it failed, if it did. Even an import can, and the controller must hear of that."""
    from . import folders, format, lend
    from .write import take, variables, write

    before, folder, values = _progress(), folders.kept(), variables(shell, [])
    if format.archive(folders.rank()) in folder.files() and not (yes or _has_kept.is_set()):
        return "still has variables that were not restored: `%pxrestore --kept` sets them, and `--yes` replaces them"
    patience = SHORT_PATIENCE if may_hang else readiness.timeout()
    taken, contents, groups = take(shell, values, patience, out_of_step_since, kept_as=str(question))
    if is_lending:
        taken.index["lending"] = lend.describe(values, contents, groups)
    write(taken, folder)
    _has_kept.set()
    if is_stuck and _progress() != before:
        return "its cell went on meanwhile, so its variables may be of different steps"
    return None


def start(shell: Shell, question: int, **order: Any) -> None:
    def run() -> None:
        try:
            with _alone, writes.unguarded():
                answer = _keep(shell, question, **order)
        except OSError as cause:
            answer = f"can't write to its temporary folder: {cause.strerror or cause}"
        except BaseException as error:  # The controller waits for an answer.
            answer = f"{type(error).__name__}: {error}"
        channel.send(0, {"answer": {"question": question, "answer": {"failure": answer}}})

    threading.Thread(target=run, name="tpukernel-keep", daemon=True).start()
