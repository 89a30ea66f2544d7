"""A running slice, from Python."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from . import methods, screens
from .cell import Cell
from .errors import Error
from .methods import Targets, targets_as_text
from .remote_calls import caller, send
from .session import Session
from .transfer.calls import Call
from .transfer.pull import pull


class Slice:
    """A connection to a slice. Closing it leaves the slice, its cells and its variables alone.

    Every magic is also a method, with its flags as keywords: `%pxlog 3 --cell 12` is `log(3, cell=12)`.
    """

    def __init__(self, connection_file: str | os.PathLike[str] | None = None, name: str | None = None) -> None:
        self._session = Session()
        file = None if connection_file is None else str(Path(connection_file).expanduser().absolute())
        try:
            self._found = self._session.choose(name, file)
        except BaseException:
            self.close()
            raise
        self.name: str | None = self._found["name"] or name
        self.connection_file = Path(self._found["connection_file"])

    def run(self, code: str, targets: Targets = None, *, block: bool = True, quiet: bool = False, **flags: Any) -> Cell:
        """Runs a cell on every host, or on `targets`, and shows its folded output unless `quiet`.

        Raises `CellError` unless it finished on all of them. Without `block`, `Cell.wait` does that.
        """
        if not isinstance(code, str):
            raise TypeError(f"code must be text, not {type(code).__name__}")
        # What only a program reads has every host's own lines.
        exact = flags.pop("exact", quiet or not block or not screens.has_a_reader())
        flags["exact" if exact else "no_exact"] = True
        arguments = methods.as_json({**flags, "targets": targets, "block" if block else "noblock": True})
        work = {"method": {"name": "%%px", "arguments": arguments, "body": code}}
        cell = self._session.run(work, None if quiet else screens.here()).cell
        assert cell is not None
        return cell

    def _caller(self, targets: Targets, now: bool = False) -> Call:
        return caller(self._session, targets_as_text(targets), now)

    def push(
        self, values: Mapping[str, Any], targets: Targets = None, *, sharding: str | None = None, now: bool = False
    ) -> None:
        """Sets these variables on every host, or on `targets`. The values are sent once, for all of them.

        With `sharding`, such as `"P('x')"`, their arrays become global ones, and each host gets only its shards. With
        `now`, they are set at the running cell's boundary.
        """
        send(self._session, values, targets_as_text(targets), sharding, now)

    def pull(self, name: str, targets: Targets = None, *, force: bool = False, now: bool = False) -> Any:
        """The hosts' variable: one value if they agree, else a `PerHost` list with `.ranks`.

        JAX's arrays arrive whole, as NumPy's. `name` may go on with attributes, keys and a slice, as in
        `state.params["w"][:2]`. More than 1 GiB needs `force`. With `now`, it is read at the running cell's boundary.
        """
        return pull(self._caller(targets, now), name, force, now).value

    def profile(self, code: str | None = None, **flags: Any) -> str:
        """Traces all hosts while they run `code`, or else for `seconds`, and returns the report."""
        magic = "%pxprofile" if code is None else "%%pxprofile"
        return str(methods.call(self._session, magic, code or "", **flags))

    def sync(self, folder: str | os.PathLike[str], targets: Targets = None, **flags: Any) -> None:
        """Copies the folder's changed files to the hosts, puts them on the path and reloads the changed modules."""
        methods.call(self._session, "%pxsync", folder=folder, targets=targets, **flags)

    def status(self, **flags: Any) -> dict[str, Any]:
        """The slice's `name`, `controller_pid`, `warnings` and `hosts`, as in `tpukernel status --json`."""
        return dict(methods.call(self._session, "%pxstatus", **flags))

    def stack(self, targets: Targets = None, **flags: Any) -> str:
        """Where each host's Python is, folded, the odd host first."""
        return str(methods.call(self._session, "%pxstack", targets=targets, **flags))

    def restart(self, *, yes: bool = False, **flags: Any) -> None:
        """Starts a fresh Python on every host, and waits until all are ready.

        While another client's cell runs it asks first, unless `yes`.
        """
        methods.call(self._session, "%pxrestart", yes=yes, **flags)

    def _magics_by_method(self) -> dict[str, dict[str, Any]]:
        magics = [] if self._session.is_closed else self._session.magics
        return {name: magic for magic in magics if (name := methods.name_of(magic))}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if not name.startswith("_") and (magic := self._magics_by_method().get(name)):
            return methods.method(self._session, magic)
        raise AttributeError(f"'Slice' object has no attribute {name!r}, or is closed")

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._magics_by_method()})

    def activate(self) -> None:
        """Points `%%px` and the other magics at this slice, taking them over from ipyparallel if it has them."""
        from .magics import activate

        shell = screens.current_shell()
        if shell is None:
            raise Error("magics need IPython or a notebook")
        name = self._found["name"]
        activate(shell).choose(name, None if name else str(self.connection_file))

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Slice:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Slice {self.name or self.connection_file}>"


def connect(name: str | None = None, *, connection_file: str | os.PathLike[str] | None = None) -> Slice:
    """Connects to the slice in `connection_file` or `TPUKERNEL_CONNECTION_FILE`, else by name, else the only one."""
    return Slice(connection_file, name)
