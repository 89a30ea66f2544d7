"""A host's side of an autosave. `controller/src/care/saving.rs` has the order of the steps.

`copy` and `find` are cells. The other steps run on a thread, beside the user's cell.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from .. import free_memory
from ..channel import Buffer, channel
from ..frameworks import readiness
from ..output import origins
from ..shell import Shell
from ..steps import writes
from ..transfer import arrays
from ..transfer.calls import Answer
from . import flaws, folders, format, restore, retention, shards, surroundings
from . import write as writing
from .archive import Damaged
from .progress import size
from .save import remove_unless_whole, write_manifest, write_missing
from .storage import Folder

# Of the free memory, what a copy may take.
MOST_OF_MEMORY = 0.8
# A left-out variable that had arrays may hold the model.
DONATED = "donated"
# With a time behind it, the name of an empty file in a save that the hosts went on without.
SPARED = "spared-"

_one_at_a_time = threading.Lock()
# Each has at most one save, by its name.
_copies: dict[str, writing.Taken] = {}
_left: dict[str, dict[str, shards.Shard]] = {}
_sizes: dict[str, Counter[str]] = {}


def _attempt(step: Callable[[], Any]) -> Any:
    try:
        with writes.unguarded():
            return step()
    except OSError as cause:
        return {"failure": f"can't write to {os.environ.get(folders.DEFAULT)}: {cause.strerror or cause}"}
    except Exception as error:  # The controller waits for an answer, and the user's cell must not hear of it.
        return {"failure": f"{type(error).__name__}: {error}"[:500]}


def _copy(shell: Shell, save: str) -> dict[str, Any]:
    _copies.clear()
    _left.clear()
    _sizes.clear()
    values = writing.variables(shell, [])
    taken, contents, _ = writing.take(shell, values, readiness.timeout(), origins.job().out_of_step_since)
    needed = sum(shards.least_bytes(each, is_alone=True) for each in taken.shards.values())
    if needed > MOST_OF_MEMORY * (free := free_memory.available()):
        raise MemoryError(f"a copy of this host's arrays takes {size(needed)}, and {size(free)} of memory is free")
    for number, each in taken.shards.items():
        array = contents.arrays[number]
        is_on_chips = arrays.is_jax_array(array) and all(device.platform != "cpu" for device in array.devices())
        taken.shards[number] = shards.copied(each, shares_memory=not is_on_chips)
    saved, left_out = {id(contents.arrays[number]) for number in taken.shards}, taken.index["left_out"]
    lost = [name for name in left_out if flaws.holds_other_arrays(values[name], saved, shell.user_ns)]
    _copies[save], _sizes[save] = taken, Counter()
    for number, name in taken.holders.items():
        _sizes[save][name] += sum(shard.size for shard in taken.shards[number])
    answer = {**taken.names(), "with_own_arrays": sorted({*taken.holders.values(), *lost})}
    answer["has_kept"] = restore.has_kept(shell, [])[0]
    return {**answer, "bytes": taken.least_bytes(), "devices": surroundings.local_devices()}


def copy(shell: Shell, buffers: list[Buffer], save: str) -> Answer:
    """The only step that holds the user's loop up. It does not touch the folder, which may not answer."""
    began = time.monotonic()
    return {**_attempt(lambda: _copy(shell, save)), "seconds": time.monotonic() - began}, ()


def _root() -> Folder:
    (root := folders.resolve(None)).create()
    return root


def _write(save: str) -> dict[str, Any]:
    taken = _copies[save]
    _left[save] = writing.write(taken, _root() / save)
    donated = [name for name, why in taken.index["left_out"].items() if DONATED in why]
    return {"flaws": sorted({*flaws.in_copies(taken), *(f"`{name}` {retention.LEFT_OUT}" for name in donated)})}


def _complete(save: str, hosts: int) -> dict[str, Any]:
    taken, left = _copies.pop(save), _left.pop(save)
    missing = {name for name, shard in write_missing(_root() / save, hosts, left).items() if shard.is_replica}
    described = ((name, taken.index["arrays"][number]["shards"]) for number, name in taken.holders.items())
    return {
        "flaws": sorted(
            {flaws.differing(name) for name, parts in described if any(part["name"] in missing for part in parts)}
        )
    }


def _series(root: Folder, ending: str) -> dict[str, retention.Autosave | None]:
    """The saves whose names end so, the oldest first. One that is not whole is None."""

    def read(name: str) -> retention.Autosave:
        manifest, marks = folders.manifest(root / name), (root / name).files()
        spared_at = min((mark for mark in marks if mark.startswith(SPARED)), default=None)
        return retention.Autosave(name, set(manifest.get("flaws", ())), manifest.get("sizes", {}), spared_at)

    found = {}
    for name in sorted(name for name in root.folders() if name.endswith(ending)):
        with contextlib.suppress(Damaged):  # It is neither restored nor removed.
            found[name] = read(name) if folders.is_whole(root / name) else None
    return found


def _commit(save: str, manifest: dict[str, Any], spared: str | None) -> dict[str, Any]:
    root, sizes = _root(), _sizes.pop(save)
    earlier = {name: found for name, found in _series(root, save[save.index("-auto-") :]).items() if name != save}
    whole = [found for found in earlier.values() if found is not None]
    for at, found in enumerate(whole):
        if spared and found.name < spared and not found.spared_at:
            with (root / found.name).new_file(SPARED + spared):
                whole[at] = found._replace(spared_at=SPARED + spared)
    answer = write_manifest(root / save, {**manifest, "sizes": sizes})
    for name in earlier.keys() - retention.to_keep([*whole, retention.Autosave(save, set(manifest["flaws"]), sizes)]):
        (root / name).remove(format.MANIFEST)
        (root / name).remove_all()
    new_flaws = sorted(set(manifest["flaws"]) - whole[-1].flaws) if whole else []
    return {**answer, "new_flaws": new_flaws, "free": root.free()}


def _discard(save: str) -> None:
    _copies.pop(save, None)
    _left.pop(save, None)
    remove_unless_whole(folders.resolve(None) / save)


def _try_folder(trial: str, size: int) -> dict[str, Any]:
    folder, data = _root() / f".trial-{trial}", os.urandom(min(size, 1 << 20))
    folder.create()
    began = time.monotonic()
    with folder.new_file(format.archive(folders.rank())) as file:
        for _ in range(size // len(data)):
            file.write(data)
    return {"seconds": time.monotonic() - began, "free": folder.free()}


def _end_trial(trial: str, hosts: int) -> dict[str, Any]:
    if folders.rank() != 0:
        return {}
    found = (folder := _root() / f".trial-{trial}").files()
    folder.remove_all()
    return {} if len(found) == hosts else {"failure": f"does not share {_root()} with all other hosts"}


STEPS: dict[str, Callable[..., Any]] = {
    step.__name__[1:]: step for step in (_write, _complete, _commit, _discard, _try_folder, _end_trial)
}


def start(question: int, name: str, arguments: dict[str, Any]) -> None:
    def run() -> None:
        # A trial must not wait for a save, which may take many minutes.
        with contextlib.nullcontext() if "trial" in arguments else _one_at_a_time:
            answer = _attempt(lambda: STEPS[name](**arguments))
        channel.send(0, {"answer": {"question": question, "answer": answer or {}}})

    threading.Thread(target=run, name="tpukernel-autosave", daemon=True).start()


def find(shell: Shell, buffers: list[Buffer], series: str, hosts: int) -> Answer:
    """The slice's newest autosave, if it has one."""
    root = folders.resolve(None)
    if not (whole := [found for found in _series(root, f"-auto-{series}").values() if found is not None]):
        return None, ()
    better = retention.better(whole)
    older = better and (better[0], str(root / better[1].name))
    return {**restore.find(shell, buffers, str(root / whole[-1].name), hosts)[0], "older": older}, ()
