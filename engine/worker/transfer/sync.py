"""The host's side of `%pxsync`: its copy of a folder. It says which files it lacks, and then takes them."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from .. import synced_before
from ..channel import Buffer
from ..output import origins
from ..shell import Shell
from . import mirror
from .calls import Answer, plain
from .modules import Modules
from .reload import Reloader
from .sources import import_as, scratch

RECORD_VERSION = 1
MOST_NAMED = 8


def _home() -> Path:
    return scratch() / synced_before.FOLDER


def _is_inside(path: str) -> bool:
    return all(part not in ("", ".", "..") for part in path.split("/"))


class _Copy:
    def __init__(self, manifest: Buffer) -> None:
        listing = json.loads(bytes(manifest))
        self.root, self.name = Path(listing["root"]), listing["name"]
        self.files: list[dict[str, Any]] = listing["files"]
        # It lists only what a script imports.
        self.is_partial: bool = listing["is_partial"]
        self.paths = {file["path"] for file in self.files}
        for path in (self.name, *self.paths):
            if not _is_inside(path):
                raise plain(ValueError(f"nothing was synced: `{path}` is not a path inside the folder"))
        key = hashlib.sha256(os.fsencode(self.root / self.name)).hexdigest()[:8]
        self.folder = _home() / key / self.name
        self.record_file = _home() / f"{key}.json"
        # What was written, by path: its digest, whether it is a program, and how the file then looked.
        self._written = self._read_record()

    def _read_record(self) -> dict[str, list[Any]]:
        try:
            record = json.loads(self.record_file.read_bytes())
            if record["version"] != RECORD_VERSION:
                raise ValueError(f"it has version {record['version']}")
            return dict(record["files"])
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, KeyError, TypeError) as cause:
            error = OSError(f"nothing was synced: can't read {self.record_file}, the list of synced files: {cause}")
            raise plain(error, f"remove it and {self.folder}, and run %pxsync again") from None

    def _look(self, path: str) -> list[int]:
        try:
            status = (self.folder / path).lstat()
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [status.st_size, status.st_mtime_ns]

    def lacking(self) -> list[int]:
        return [
            number
            for number, file in enumerate(self.files)
            if self._written.get(file["path"]) != [file["sha256"], file["executable"], *self._look(file["path"])]
        ]

    def extra(self) -> list[str]:
        """Only what a sync wrote is ever removed, and not what the hosts' code has put beside it."""
        packages = {path.partition("/")[0] for path in self.paths}
        unlisted = (path for path in self._written if path not in self.paths)
        return [path for path in unlisted if not self.is_partial or path.partition("/")[0] in packages]

    def written(self) -> list[str]:
        return list(self._written)

    def _place(self, path: str) -> Path:
        file: Path = self.folder / path
        if file.parent.resolve() != file.parent:
            raise plain(OSError(f"{file.parent} leads through a link, out of the synced folder"), "remove that link")
        if file.suffix == ".py":
            # Python trusts it if the source has the same size and was written in the same second.
            Path(importlib.util.cache_from_source(str(file))).unlink(missing_ok=True)
        return file

    def remove(self, paths: list[str]) -> None:
        for path in paths:
            self._place(path).unlink(missing_ok=True)
            del self._written[path]
        # A folder that stayed could still be imported.
        folders = {folder for path in paths for folder in Path(path).parents[:-1]}
        for folder in sorted(folders, key=lambda folder: -len(folder.parts)):
            if (self.folder / folder).is_dir() and set(os.listdir(self.folder / folder)) <= {"__pycache__"}:
                shutil.rmtree(self.folder / folder)

    def write(self, entry: dict[str, Any], data: Buffer) -> None:
        path, executable = entry["path"], entry["executable"]
        file = self._place(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        _replace(file, data, 0o755 if executable else 0o644)
        self._written[path] = [entry["sha256"], executable, *self._look(path)]

    def save_record(self) -> None:
        _replace(self.record_file, json.dumps({"version": RECORD_VERSION, "files": self._written}).encode(), 0o644)

    def import_roots(self) -> list[Path]:
        if self.is_partial:
            earlier = (Path(root) for root in synced_before.roots() if Path(root).is_relative_to(self.folder.parent))
            return list(dict.fromkeys([self.folder, *earlier]))
        if "__init__.py" in self.paths:
            return [self.folder.parent]
        has_src = "src/__init__.py" not in self.paths and any(path.startswith("src/") for path in self.paths)
        return [self.folder, *([self.folder / "src"] if has_src else []), self.folder.parent]

    def checked_modules(self, lacking: list[int]) -> Modules:
        """Fails if the sync would leave other code running under one of the folder's names."""
        roots = [str(root) for root in self.import_roots()]
        modules = Modules(str(_home()), str(self.folder), str(self.root), roots, self.paths)
        changed = {self.files[number]["path"] for number in lacking}
        if conflicts := list(modules.conflicts(changed, set(self.extra()))):
            named = conflicts[:MOST_NAMED]
            more = f"\nand {len(conflicts) - MOST_NAMED} more" if len(conflicts) > MOST_NAMED else ""
            error = ImportError("nothing was synced: " + "\n".join(each.problem for each in named) + more)
            raise plain(error, "\nhint: ".join(dict.fromkeys(each.remedy for each in named)))
        return modules


def _replace(file: Path, data: Buffer, mode: int) -> None:
    """Whoever reads the file meanwhile sees all of the old one or all of the new."""
    partial = _home() / "partial"
    partial.write_bytes(data)
    partial.chmod(mode)
    partial.replace(file)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def offer(shell: Shell, buffers: list[Buffer]) -> Answer:
    copy = _Copy(buffers[0])
    lacking = copy.lacking()
    copy.checked_modules(lacking)
    return lacking, ()


def deliver(shell: Shell, buffers: list[Buffer]) -> None:
    copy = _Copy(buffers[0])
    contents = dict(zip(json.loads(bytes(buffers[1])), buffers[2:], strict=True))
    lacking, extra = copy.lacking(), copy.extra()
    if not contents.keys() >= set(lacking):
        raise plain(RuntimeError("nothing was synced: this host's copy changed meanwhile"), "run %pxsync again")
    for number in lacking:
        if hashlib.sha256(contents[number]).hexdigest() != copy.files[number]["sha256"]:
            error = RuntimeError(f"nothing was synced: {copy.files[number]['path']} changed while it was being sent")
            raise plain(error, "run %pxsync again, or list it in .gitignore if something keeps writing to it")
    modules = copy.checked_modules(lacking)
    reloader = Reloader(shell, modules)
    try:
        copy.folder.mkdir(parents=True, exist_ok=True)
        try:
            for path in extra:
                reloader.forget(path)
            copy.remove(extra)
            for number in lacking:
                reloader.note_change(copy.files[number]["path"])
                copy.write(copy.files[number], contents[number])
        finally:
            copy.save_record()
        roots = [str(root) for root in copy.import_roots()]
        synced = synced_before.with_folder(str(_home()), str(copy.folder), str(copy.root), roots)
        _replace(_home() / synced_before.FILE, synced, 0o644)
    except OSError as cause:
        raise plain(OSError(f"the sync stopped part of the way: {cause}"), "mend that, and run %pxsync again") from None

    try:
        mirror.update(_home(), copy.folder, copy.record_file, copy.written(), origins.job().lead)
    except (OSError, ValueError, KeyError) as cause:
        print(f"Warning: a host that is replaced will lack this sync: {cause}", file=sys.stderr)

    import_as(copy.folder, copy.root)
    synced_before.put_first(roots)
    importlib.invalidate_caches()
    changes = f"{_count(len(lacking), 'file')} copied" + (f", {len(extra)} removed" if extra else "")
    if not copy.is_partial:
        print(f"{copy.name}: {changes if lacking or extra else 'up to date'}")
    if (reloaded := reloader.reload()) and not copy.is_partial:
        more = f" and {len(reloaded) - MOST_NAMED} more" if len(reloaded) > MOST_NAMED else ""
        print(f"Reloaded {', '.join(sorted(reloaded)[:MOST_NAMED])}{more}")
