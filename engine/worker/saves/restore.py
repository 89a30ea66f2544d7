"""The calls of `%pxrestore`. One host does `find`; all `load`, which sets no variable; and then all `apply`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..channel import Buffer
from ..shell import Shell
from ..steps.stopped import Stopped
from ..transfer.calls import Answer, plain
from ..transfer.classes import Arrivals
from ..transfer.sources import remember
from . import folders, format, surroundings
from .archive import Archives, Damaged
from .progress import Bar
from .storage import Folder
from .unpickler import Loader


class Loaded(NamedTuple):
    values: dict[str, Any]
    surroundings: dict[str, Any] | None
    classes: Arrivals
    described: dict[str, Any]


# By the name of the restore, between `load` and `apply`.
_loaded: dict[str, Loaded] = {}


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except Damaged as cause:
        error = Damaged(f"no variable was changed: {cause}")
        raise plain(error, "`%pxrestore --list` shows the other saves") from None


def listing(shell: Shell, buffers: list[Buffer], folder: str | None) -> Answer:
    def describe(save: Folder) -> dict[str, Any]:
        try:
            found = folders.manifest(save)
        except Damaged:
            return {"folder": str(save), "fault": "damaged"}
        if found["format"] != format.VERSION:
            return {"folder": str(save), "fault": "of a newer tpukernel"}
        return {**found, "folder": str(save), "hosts": len(found["hosts"])}

    root = folders.resolve(folder)
    return {"folder": str(root), "saves": [describe(save) for save in folders.saves_in(root)]}, ()


def find(shell: Shell, buffers: list[Buffer], folder: str | None, hosts: int) -> Answer:
    if not (saves := folders.saves_in(root := folders.resolve(folder))):
        raise plain(FileNotFoundError(f"there is no whole save in {root}"), "name the folder that `%pxsave` printed")
    with _reading():
        found = folders.manifest(saves[-1])
    folders.check_version(found, saves[-1])
    if len(found["hosts"]) != hosts:
        error = ValueError(f"{saves[-1]} is of {len(found['hosts'])} hosts, and this slice has {hosts}")
        raise plain(error, "restore it on a slice of the same shape")
    return {**found, "folder": str(saves[-1]), "hosts": hosts}, ()


def _rank_with_these_devices(folder: Folder, hosts: list[list[int] | None]) -> int:
    """On a new slice, JAX may number the same rank's devices otherwise."""
    rank, own = folders.rank(), surroundings.local_devices()
    if hosts[rank] is None or hosts[rank] == own:
        return rank
    if own not in hosts:
        error = ValueError(f"no variable was changed: {folder} is of hosts with other devices")
        raise plain(error, "restore it on a slice of the same shape, before a cell has used JAX")
    print("JAX's processes have other ranks than when this was saved. Variables go with the process.", file=sys.stderr)
    return hosts.index(own)


def _load_pickles(loader: Loader, archives: Archives, groups: list[list[str]]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the values, and why each other one did not load."""
    values, unloaded, failed = dict[str, Any](), dict[str, str](), list[int]()
    # One that failed may have needed a global of a later one.
    for numbers in ([number for number, names in enumerate(groups) if names], failed):
        for number in list(numbers):
            try:
                group = loader.load(archives.read(f"{number}.pickle"))
            except Exception as error:  # The value's own code runs, and may raise anything.
                if isinstance(error, Damaged | MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
                    raise
                why = f"it does not load: {type(error).__name__}: {error}".partition("\n")[0][:200]
                unloaded |= dict.fromkeys(groups[number], why)
                failed.append(number)
            else:
                values |= group
                loader.lend(group)
    return values, {name: why for name, why in unloaded.items() if name not in values}


def _load(shell: Shell, archives: Archives, restore: str) -> dict[str, Any]:
    index = archives.index()
    bar = Bar("Restoring", sum(array["bytes"] for array in index["arrays"].values()))
    loader = Loader(shell.user_ns, archives, index["arrays"], bar.advance)
    try:
        values, unloaded = _load_pickles(loader, archives, index["pickles"])
    finally:
        loader.take_back()
    if index["kept_as"] is None and (name := next(filter(shell.user_ns.__contains__, unloaded), None)):
        error = RuntimeError(f"no variable was changed, since `{name}` would have stayed as it is: {unloaded[name]}")
        raise plain(error, "mend that, or delete the variable to restore the others")
    others = loader.load(archives.read(format.SURROUNDINGS)) if index["has_surroundings"] else None
    surroundings.import_modules(index["before_loading"])
    for file, source in index["sources"].items():
        remember(file, source)
    bar.close()
    _loaded[restore] = Loaded(values, others, loader.arrivals, index)
    answer = {"names": list(values), "left_out": index["left_out"] | unloaded, "suspects": index["suspects"]}
    return {**answer, "unloaded": sorted(unloaded), "kept_as": index["kept_as"]}


def has_kept(shell: Shell, buffers: list[Buffer]) -> Answer:
    return format.archive(folders.rank()) in folders.kept().files(), ()


def load(shell: Shell, buffers: list[Buffer], restore: str, folder: str | None) -> Answer:
    """With no folder, what was kept over a restart."""
    _loaded.clear()
    path, rank = folders.kept() if folder is None else folders.resolve(folder), folders.rank()
    if folder is None and format.archive(rank) not in path.files():
        raise plain(FileNotFoundError("no variables are kept from a restart"), "`%pxrestore --list` shows the saves")
    with _reading():
        hosts = [] if folder is None else folders.manifest(path)["hosts"]
        with Archives(path, rank, len(hosts)) as archives:
            surroundings.prepare(archives.index()["before_loading"])
        with Archives(path, _rank_with_these_devices(path, hosts) if hosts else rank, len(hosts)) as archives:
            return _load(shell, archives, restore), ()


def apply(shell: Shell, buffers: list[Buffer], restore: str, without: list[str], is_done: bool) -> None:
    """`is_done` says that nothing more could be had from what was kept."""
    if (loaded := _loaded.pop(restore, None)) is None:
        raise plain(RuntimeError("a restart or another restore came in between"), "restore again")
    prefix, dropped = f"{format.STOPPED}.", set(without)
    values = {name: value for name, value in loaded.values.items() if name not in dropped}
    if stopped := {name.removeprefix(prefix): values.pop(name) for name in list(values) if name.startswith(prefix)}:
        values[format.STOPPED] = Stopped(**stopped)
    for arrival in loaded.classes:
        if arrival.differing_variables():
            arrival.update()
    shell.user_ns.update(values)
    surroundings.share_with_modules(loaded.described["before_loading"], values)
    if loaded.surroundings is not None:
        surroundings.apply(loaded.surroundings, loaded.described.get("unknown_generators", ()))
    if loaded.described["kept_as"] is not None and is_done:
        folders.kept().remove_all()


def discard(shell: Shell, buffers: list[Buffer], restore: str) -> None:
    _loaded.pop(restore, None)
