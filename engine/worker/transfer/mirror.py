"""A second copy of each synced folder in the lasting folder, from which a replaced host takes its own."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from .. import lasting, synced_before


def update(home: Path, copy: Path, record: Path, paths: Iterable[str], is_lead: bool) -> None:
    """`copy` and its `record` are in `home`. Where hosts share the mirror, the lowest of them writes it."""
    if (found := lasting.folder()) is None:
        return
    mirror = Path(found[0], synced_before.FOLDER)
    if is_lead or not found[1]:
        wanted, target = set(paths), mirror / copy.relative_to(home)
        mirror.mkdir(0o700, parents=True, exist_ok=True)
        there = json.loads((mirror / record.name).read_bytes())["files"] if (mirror / record.name).exists() else {}
        here = json.loads(record.read_bytes())["files"]
        for path in there.keys() - wanted:
            (target / path).unlink(missing_ok=True)
        for path in (path for path in wanted if there.get(path, [])[:2] != here[path][:2]):
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(copy / path, target / path)
        lasting.write(str(mirror / record.name), record.read_bytes())
    listed = json.dumps({"home": str(home), "folders": json.loads((home / synced_before.FILE).read_bytes())})
    lasting.write(str(lasting.of_rank(synced_before.LIST)), listed.encode())


def bring_back(listed: Path, home: Path) -> None:
    found, folders = json.loads(listed.read_bytes()), {}

    def moved(path: str) -> str:
        return str(home / Path(path).relative_to(found["home"]))

    for copy, (original, roots) in found["folders"].items():
        key = Path(copy).relative_to(found["home"]).parts[0]
        shutil.copytree(listed.with_name(synced_before.FOLDER) / key, home / key, dirs_exist_ok=True)
        shutil.copyfile(listed.with_name(synced_before.FOLDER) / f"{key}.json", home / f"{key}.json")
        folders[moved(copy)] = (original, list(map(moved, roots)))
    (home / synced_before.FILE).write_text(json.dumps(folders))
