"""Writes one host's archive: `take` pickles the variables, and `write` adds their arrays."""

from __future__ import annotations

import errno
import json
import time
import zipfile
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..shell import Shell
from ..steps import ages
from ..steps.stopped import Stopped
from ..transfer import arrays, tensors
from ..transfer.calls import plain
from . import folders, format, shards, surroundings, torch_state
from .progress import Bar, size
from .storage import Folder

if TYPE_CHECKING:
    from .pickler import Contents, Group


@dataclass
class Taken:
    """All that goes into an archive."""

    index: dict[str, Any]
    pickles: dict[str, bytes]
    # Each by an array's number.
    shards: dict[int, list[shards.Shard]]
    holders: dict[int, str]

    def names(self) -> dict[str, Any]:
        """`Names` in `wire/protocol/src/saves.rs`."""
        names = [name for group in self.index["pickles"] for name in group]
        return {"names": names, "left_out": self.index["left_out"], "suspects": self.index["suspects"]}

    def least_bytes(self) -> int:
        is_alone = self.index["kept_as"] is not None
        return sum(map(len, self.pickles.values())) + sum(
            shards.least_bytes(each, is_alone) for each in self.shards.values()
        )


def variables(shell: Shell, names: list[str]) -> dict[str, Any]:
    """With no names, all that are the user's. One that this host lacks is passed over."""
    namespace, hidden = dict(shell.user_ns), shell.user_ns_hidden

    def is_users(name: str) -> bool:
        is_ipythons = name in hidden and hidden[name] is namespace[name]
        return name.isidentifier() and not (is_ipythons or name.startswith("__") or name == "_")

    values = {name: value for name, value in namespace.items() if (name in names if names else is_users(name))}
    if isinstance(values.get(format.STOPPED), Stopped):
        values |= {f"{format.STOPPED}.{name}": value for name, value in vars(values.pop(format.STOPPED)).items()}
    return values


def spans_hosts(array: Any) -> bool:
    return arrays.is_jax_array(array) and not array.is_fully_addressable


def _type_name(dtype: Any) -> str:
    return tensors.type_name(dtype) if tensors.holds_bits(dtype) else str(dtype.name)


def take(
    shell: Shell,
    values: dict[str, Any],
    patience: float,
    out_of_step_since: int | None,
    *,
    is_all: bool = True,
    kept_as: str | None = None,
) -> tuple[Taken, Contents, list[Group]]:
    """What is kept over a restart has a name in `kept_as`, and needs no other host's archive."""
    try:
        from . import pickler
    except ImportError as missing:
        raise plain(ImportError(f"a save needs {missing.name}"), f"run `%pip install {missing.name}`") from None
    contents = pickler.Contents(shell.user_ns, time.monotonic() + patience)
    groups, left_out = pickler.pickle_all(contents, values)
    pickles = {f"{number}.pickle": group.pickle for number, group in enumerate(groups)}
    held = {name: numbers for group in groups for name, numbers in group.by_name.items() if numbers}
    numbers = set[int]().union(*(group.arrays for group in groups))
    if is_all:
        others = pickler.dump(contents, surroundings.with_variables())
        pickles[format.SURROUNDINGS], numbers = others.file.getvalue(), numbers | others.arrays
    found = {number: contents.arrays[number] for number in sorted(numbers)}
    paths = pickler.paths(contents, {name: values[name] for name in held})

    # A collective changes a tensor in place, so any may be wrong.
    exposed = {id(array) for array in contents.torch.arrays()} if torch_state.has_joined() else set()

    def is_suspect(number: int) -> bool:
        array = contents.arrays[number]
        if id(array) in exposed:
            return out_of_step_since is not None
        return out_of_step_since is not None and spans_hosts(array) and ages.made_by(array) >= out_of_step_since

    index = {
        "format": format.VERSION,
        "kept_as": kept_as,
        "pickles": [group.names for group in groups],
        "has_surroundings": is_all,
        "left_out": left_out,
        "suspects": [name for name, own in held.items() if any(map(is_suspect, own))],
        "arrays": {
            number: {"path": paths.get(id(array)), "dtype": _type_name(array.dtype), "shape": array.shape}
            for number, array in found.items()
        },
        "sources": contents.sources,
        "before_loading": surroundings.before_loading(values, is_for_restart=kept_as is not None),
    }
    by_array = {number: list(shards.shards_of(array, folders.rank())) for number, array in found.items()}
    holders = {number: name for name, own in reversed(held.items()) for number in own}
    return Taken(index, pickles, by_array, holders), contents, groups


def write(taken: Taken, folder: Folder, title: str | None = None) -> dict[str, shards.Shard]:
    """Returns the shards that it has left to other hosts. With a title it shows a bar."""
    folder.create()
    if (free := folder.free()) is not None and (needed := taken.least_bytes()) > free:
        raise OSError(errno.ENOSPC, f"this host's part takes {size(needed)}, and there is room for {size(free)}")
    rank, bar = folders.rank(), Bar(title, sum(shard.size for each in taken.shards.values() for shard in each))
    with folder.new_file(format.archive(rank)) as file, zipfile.ZipFile(file, "w") as archive:
        writer = shards.Writer(archive, rank, taken.index["kept_as"] is not None, bar.advance)
        for number, each in taken.shards.items():
            parts = [{"name": writer.write(shard), "device": shard.device, "box": shard.box} for shard in each]
            taken.index["arrays"][number] |= {"shards": parts, "bytes": sum(shard.size for shard in each)}
        for name, pickle in taken.pickles.items():
            archive.writestr(name, pickle)
        archive.writestr(format.INDEX, json.dumps(taken.index))
    bar.close()
    return writer.left
