"""`%pxrestart --keep` with hosts that have lost their variables. `client/src/lending.rs` has the order of the calls.

Such a host gets the lowest other host's pickles, for the variables that are equal on all others, and each of its shards
from a host that had a replica of it.
"""

from __future__ import annotations

import hashlib
import json
import shutil
import zipfile
from typing import Any

from ..channel import Buffer
from ..shell import Shell
from ..transfer import arrays, global_tensors, tensors
from ..transfer.calls import Answer
from ..transfer.check import Content
from ..transfer.replicas import box_of
from ..transfer.sources import scratch
from . import folders, format, shards, surroundings
from .archive import Archives
from .pickler import Contents, Group
from .write import spans_hosts

PIECE = 32 << 20
DIFFERS = "it differs between hosts, so nobody knows what a host that was lost had"
SPLIT = "a part of it was only on a host that was lost"


class _Content(Content):
    has_mesh = False

    def parts(self, value: Any) -> Any:
        self.has_mesh |= arrays.instance_of(value, "torch.distributed.device_mesh", "DeviceMesh")
        return super().parts(value)


def _digest(value: Any, devices: set[int]) -> str | None:
    """Of all but the elements of arrays that span hosts. PyTorch's shards and meshes have none: they fit one host."""
    content = _Content()
    hashed = hashlib.sha256(content(value) + repr(sorted(devices)).encode())
    if content.has_mesh:
        return None
    for array in (arrays.without_key_type(array) for _, array in list(content.arrays)):
        if tensors.is_tensor(array):
            if tensors.is_dtensor(array) or not tensors.is_tensor(found := global_tensors.readable(array)):
                return None
            hashed.update(content(found))
            continue
        parts = () if spans_hosts(array) else (shards.digest(shard.read()) for shard in shards.shards_of(array, 0))
        hashed.update(repr((array.shape, array.dtype.name, *parts)).encode())
    return hashed.hexdigest()[:32]


def describe(values: dict[str, Any], contents: Contents, groups: list[Group]) -> dict[str, Any]:
    """What goes into the index beforehand. An array's key is the same on all hosts, unlike its number."""
    digests, spanning = dict[str, str | None](), {}
    for group in groups:
        digests |= {name: _digest(values[name], group.devices) for name in group.names}
        for position, number in enumerate(
            number for number in sorted(group.arrays) if spans_hosts(contents.arrays[number])
        ):
            array = contents.arrays[number]
            boxes = {
                d.id: box_of(index, array.shape) for d, index in array.sharding.devices_indices_map(array.shape).items()
            }
            spanning[number] = {"key": f"{' '.join(group.names)} {position}", "boxes": boxes}
    others = surroundings.with_variables()
    generators = {name: _digest(others[name], set()) for name in ("random", "numpy.random", "torch")}
    members = [{"arrays": sorted(group.arrays), "devices": sorted(group.devices)} for group in groups]
    return {"digests": digests, "spanning": spanning, "groups": members, "generators": generators}


def _own() -> Archives:
    return Archives(folders.kept(), folders.rank(), 0)


def offer(shell: Shell, buffers: list[Buffer]) -> Answer:
    with _own() as archives:
        index = archives.index()
    lending, held = index["lending"], {}
    for number, array in lending["spanning"].items():
        held[array["key"]] = {str(shard["box"]): shard["name"] for shard in index["arrays"][number]["shards"]}
    devices = index["before_loading"]["devices"] or []
    return {
        "rank": folders.rank(),
        "devices": devices,
        "held": held,
        **{name: lending[name] for name in ("digests", "generators")},
    }, ()


def plan(shell: Shell, buffers: list[Buffer], offers: list[dict[str, Any]]) -> Answer:
    """Makes the lost hosts' index of this host's own, and says which host has each member that they need."""
    with _own() as archives:
        index = archives.index()
    lending, rank, present = (
        index.pop("lending"),
        folders.rank(),
        {each for offer in offers for each in offer["devices"]},
    )
    own_devices, wanted = set(index["before_loading"]["devices"] or ()), {rank: {format.SURROUNDINGS}}

    def lenders_of(number: str) -> list[tuple[int, dict[str, Any]]] | None:
        if (array := lending["spanning"].get(number)) is None:
            return [(rank, shard) for shard in index["arrays"][number]["shards"]]
        found = []
        for device, box in ((int(device), box) for device, box in array["boxes"].items() if int(device) not in present):
            names = ((offer["rank"], offer["held"].get(array["key"], {}).get(str(box))) for offer in offers)
            if (lender := next((each for each in names if each[1]), None)) is None:
                return None
            found.append((lender[0], {"name": lender[1], "device": device, "box": box}))
        return found

    for position, (names, group) in enumerate(zip(index["pickles"], lending["groups"], strict=True)):
        lenders = {str(number): lenders_of(str(number)) for number in group["arrays"]}
        is_own = bool(group["devices"]) and own_devices.issuperset(group["devices"])
        is_own |= any(lending["digests"][name] is None for name in names)
        differs = is_own or any(
            offer["digests"].get(name) != lending["digests"][name] for offer in offers for name in names
        )
        if differs or None in lenders.values():
            index["left_out"] |= dict.fromkeys(names, DIFFERS if differs else SPLIT)
            index["pickles"][position] = []
            continue
        wanted[rank].add(f"{position}.pickle")
        for number, found in lenders.items():
            index["arrays"][number]["shards"] = [shard for _, shard in found or ()]
            for lender, shard in found or ():
                wanted.setdefault(lender, set()).add(f"{shard['name']}.npy")
    for number in index["arrays"].keys() - {str(number) for group in lending["groups"] for number in group["arrays"]}:
        wanted[rank] |= {f"{shard['name']}.npy" for shard in index["arrays"][number]["shards"]}  # Of the surroundings.
    elsewhere = {name for offer in offers for name in offer["digests"]} - lending["digests"].keys()
    index["left_out"] = {**dict.fromkeys(elsewhere, DIFFERS), **index["left_out"]}
    index["unknown_generators"] = [
        name
        for name, digest in lending["generators"].items()
        if any(offer["generators"][name] != digest for offer in offers)
    ]
    before = index["before_loading"]
    before["path"] = [[entry for entry in part if not entry.startswith(str(scratch()))] for part in before["path"]]
    if "process_id" in (before.get("initialize") or ()):
        before["initialize"] = before["initialize"] if before["initialize"]["process_id"] == rank else None
    return {"index": index, "wanted": {lender: sorted(members) for lender, members in wanted.items()}}, ()


def _parcel(lender: int) -> str:
    return f"lent-{lender}.zip"


def _copy(source: Any, archive: zipfile.ZipFile, member: str) -> None:
    with source.open(member) as old, archive.open(member, "w", force_zip64=True) as new:
        shutil.copyfileobj(old, new, 1 << 20)


def pack(shell: Shell, buffers: list[Buffer], members: list[str]) -> Answer:
    with _own() as own, folders.kept().new_file(_parcel(folders.rank())) as file, zipfile.ZipFile(file, "w") as parcel:
        for member in members:
            _copy(own, parcel, member)
    return {}, ()


def give(shell: Shell, buffers: list[Buffer], offset: int) -> Answer:
    with folders.kept().open(_parcel(folders.rank())) as file:
        file.seek(offset)
        return {}, [piece] if (piece := file.read(PIECE)) else []


def take(shell: Shell, buffers: list[Buffer], lender: int, offset: int) -> None:
    (folder := folders.kept()).create()
    with open(folder.path / _parcel(lender), "ab" if offset else "wb") as file:
        file.write(buffers[0])


def unpack(shell: Shell, buffers: list[Buffer], index: dict[str, Any], lenders: list[int]) -> None:
    folder = folders.kept()
    if "process_id" in (index["before_loading"].get("initialize") or ()):
        index["before_loading"]["initialize"]["process_id"] = folders.rank()
    with folder.new_file(format.archive(folders.rank())) as file, zipfile.ZipFile(file, "w") as archive:
        for lender in lenders:
            with zipfile.ZipFile(folder.path / _parcel(lender)) as parcel:
                for member in set(parcel.namelist()) - set(archive.namelist()):
                    _copy(parcel, archive, member)
            folder.remove(_parcel(lender))
        archive.writestr(format.INDEX, json.dumps(index))
