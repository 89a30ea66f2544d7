"""The host's side of `%pxpush`."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from .. import free_memory
from ..channel import Buffer
from ..import_hooks import after_import
from ..shell import Shell
from . import pushed, pytrees
from .calls import Answer, plain
from .classes import Arrival
from .pickling import PYTHON, Unpacker, brief
from .sources import remember

ABSENT: Any = object()
CHECKED_FROM = 64 << 20

pytrees.after_import = after_import


class PythonVersionError(Exception):
    pass


def _check(python: str | None) -> None:
    if python not in (None, PYTHON):
        error = PythonVersionError(
            f"nothing was pushed: functions and classes can't move between versions of Python, and the notebook has "
            f"Python {python} while this host has Python {PYTHON}"
        )
        raise plain(error, "define them in a %%px cell, or put them in a module and use %pxsync; data can be pushed")


def _check_room(stream: list[Buffer]) -> None:
    """Arrays stay where they have arrived. All else is copied from there."""
    needed = sum(map(len, stream))
    if needed > CHECKED_FROM and needed > (free := free_memory.available()):
        error = MemoryError(f"nothing was pushed: unpickling takes {needed >> 20} MiB, and {int(free) >> 20} are free")
        raise plain(error, "push it as NumPy arrays, which need no second copy")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def lacking(shell: Shell, buffers: object, names: list[str], python: str | None) -> Answer:
    """The globals of the pushed code that this host would take, each with the digest of what a push last brought."""
    _check(python)
    return {name: pushed.digest_of(name) for name in names if pushed.is_replaceable(shell, name)}, ()


def _load(unpacker: Unpacker, name: str) -> Any:
    try:
        return unpacker.load()
    except ModuleNotFoundError as cause:
        error = ModuleNotFoundError(
            f"nothing was pushed: `{name}` needs the module `{cause.name}`, which this host lacks"
        )
        raise plain(error, "`%px %pip install NAME` installs a package, and `%pxsync DIR` copies your own") from None
    except Exception as cause:
        unreadable = pickle.UnpicklingError(
            f"nothing was pushed: can't unpickle `{name}`: {type(cause).__name__}: {cause}"
        )
        raise plain(unreadable, "see that its packages have the same versions here as in the notebook") from None


def _set_all_or_none(namespace: dict[str, Any], unpacker: Unpacker, names: list[str], taken: set[str]) -> None:
    before = {name: namespace.get(name, ABSENT) for name in taken}
    builtins = namespace.get("__builtins__", __builtins__)
    try:
        for name in names:
            value = _load(unpacker, name)
            if name in taken:
                namespace[name] = value
        sources = unpacker.load()
    except BaseException:
        namespace.update(before)
        for name in before:
            if namespace[name] is ABSENT:
                del namespace[name]
        raise
    finally:
        namespace["__builtins__"] = builtins  # cloudpickle sets its own.
    for file, lines in sources.items():
        if lines and not os.path.exists(file):
            remember(file, "".join(lines))


def _settle_class(shell: Shell, arrival: Arrival, is_named: bool) -> str | None:
    """Returns the class's name if that meant an earlier version from the notebook, and now means this one."""
    name = arrival.kind.__qualname__
    if kept := pushed.update_class(arrival, is_named):
        command = f"%pxpush {name.partition('.')[0]}"
        print(
            f"The hosts keep their own {_listed(f'{name}.{each}' for each in kept)}. `{command}` sends the notebook's."
        )
    if not arrival.has_namesake():
        return None
    if name.isidentifier() and pushed.is_replaceable(shell, name):
        shell.user_ns[name] = arrival.kind
        pushed.remember(shell, name, None)
        return name
    print(
        f"Warning: the hosts define `{name}` differently, so what was pushed is not of their class and equals none of "
        f"its values. Define it in a `%%px --local` cell, or replace theirs with `%pxpush {name.partition('.')[0]}`.",
        file=sys.stderr,
    )
    return None


def _settle_classes(shell: Shell, arrivals: list[Arrival], named: set[str]) -> set[str]:
    named_values = {id(shell.user_ns[name]) for name in named}
    replaced = set()
    # A nested class has its name through the outer one, which therefore goes first.
    for arrival in sorted(arrivals, key=lambda arrival: arrival.kind.__qualname__.count(".")):
        outer = shell.user_ns.get(arrival.name.partition(".")[0]) if arrival.name else None
        is_named = id(arrival.kind) in named_values or ("." in (arrival.name or "") and id(outer) in named_values)
        if name := _settle_class(shell, arrival, is_named):
            replaced.add(name)
    return replaced


def receive(
    shell: Shell,
    buffers: list[Buffer],
    names: list[str],
    used: dict[str, str | None],
    digests: dict[str, str | None],
    pieces: int,
    python: str | None,
    scattered: str | None = None,
) -> None:
    """Sets `names`, all or none. Those that are only `used` by pushed code never replace the host's own.

    `digests` lists the values that a later push may replace, whether they came now or are here already. `scattered`
    is the token of the shards that came ahead.
    """
    _check(python)
    namespace = shell.user_ns
    own = {name for name in used if not pushed.is_replaceable(shell, name)}
    current = {name for name in used if digests.get(name) is not None and digests[name] == pushed.digest_of(name)}
    if not used.keys() <= {*names, *own, *current}:
        raise plain(
            RuntimeError("nothing was pushed: another cell changed this host's variables meanwhile"), "push again"
        )
    taken = set(names) - own - current
    _check_room(buffers[:pieces])
    unpacker = Unpacker(buffers[:pieces], buffers[pieces:])
    if scattered is not None:
        from .scatter import assemble

        unpacker.scattered = assemble(scattered)
    _set_all_or_none(namespace, unpacker, names, taken)

    for name in taken:
        if name in digests:
            pushed.remember(shell, name, digests[name])
        else:
            pushed.forget(name)
    carried = {name for name in taken if name in used and not isinstance(namespace[name], ModuleType)}
    carried |= _settle_classes(shell, unpacker.arrivals, taken - used.keys())
    if carried:
        print(f"Also pushed {_listed(carried)}, which the pushed code uses.")
    equal = {name for name in own if used[name] is not None and brief(namespace[name]) == used[name]}
    if kept := own - equal - shell.user_ns_hidden.keys():
        command = f"%pxpush {' '.join(sorted(kept))}"
        print(f"The pushed code uses the hosts' own {_listed(kept)}. `{command}` sends the notebook's.")
