"""Spares a cell those of IPython's steps that would change nothing. On a local slice they are much of its time."""

from __future__ import annotations

import re
from typing import Any

from IPython.core.autocall import IPyAutocall
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.macro import Macro

from .probes import probe

# What one of IPython's own transformers might act on: a magic, a shell escape, help, an autocall, a pasted prompt, a
# line of only spaces, or an unusual line end.
_SPECIAL = re.compile(r"[%!?\r\v\f\x1c-\x1e\x85\u2028\u2029]|^\s*[,;/]|>>>|\.\.\.|In \[|^[^\S\n]+$", re.MULTILINE)
_FIRST_NAME = re.compile(r"[A-Za-z_][\w.]*")


@probe("IPython", "each cell takes a little longer to start")
def leave_plain_python_alone() -> None:
    shell: Any = InteractiveShell.instance()
    transform, manager, prefilter = shell.transform_cell, shell.input_transformer_manager, shell.prefilter_manager

    def transformers() -> list[Any]:
        before = [manager.cleanup_transforms, manager.line_transforms, manager.token_transformers]
        return [*before, prefilter.transformers, prefilter.checkers, shell.input_transformers_post]

    built_in = [list(each) for each in transformers()]

    def is_bare_command(name: str) -> bool:
        """Whether a cell of one line that starts with `name` may be a magic, a macro or a call without its marks."""
        return bool(
            shell.autocall or shell.find_magic(name) or isinstance(shell.user_ns.get(name), (Macro, IPyAutocall))
        )

    def transform_cell(raw_cell: str) -> str:
        first = _FIRST_NAME.match(raw_cell)
        if first and not _SPECIAL.search(raw_cell) and transformers() == built_in:
            cell = raw_cell if raw_cell.endswith("\n") else raw_cell + "\n"
            if cell.count("\n") > 1 or not is_bare_command(first[0]):
                return cell
        return str(transform(raw_cell))

    shell.transform_cell = transform_cell


@probe("IPython", "each cell takes a little longer to end")
def untrack_private_state() -> None:
    """These are traits, so each assignment is validated and announced, but nothing configures or observes them."""
    shell: Any = InteractiveShell.instance()
    for owner, names in (shell.history_manager, ("_i00", "_i", "_ii", "_iii")), (shell.displayhook, ("exec_result",)):
        plain = {name: getattr(owner, name) for name in names}
        kind = type(owner)
        owner.__class__ = type(kind.__name__, (kind,), {"__module__": kind.__module__, **plain})
