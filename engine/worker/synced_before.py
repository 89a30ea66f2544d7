"""The synced folders outlive a restart and their host, and a fresh Python has them on its path again."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from . import lasting

FOLDER = "sync"
# In that folder, the newest sync last: for each copy, the user's folder and what goes on the path.
FILE = "path.json"
# In the lasting folder, each rank's copy of that file.
LIST = "synced"


def _read(home: str) -> dict[str, tuple[str, list[str]]]:
    try:
        with open(os.path.join(home, FILE), "rb") as file:
            return {copy: (original, list(roots)) for copy, (original, roots) in dict(json.load(file)).items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as cause:
        print(f"Warning: can't read the list of synced folders: {cause}", file=sys.stderr)
        return {}


def with_folder(home: str, copy: str, original: str, roots: list[str]) -> bytes:
    """The file's content once this folder has been synced."""
    others = {each: known for each, known in _read(home).items() if each != copy}
    return json.dumps({**others, copy: (original, roots)}).encode()


def put_first(roots: list[str]) -> None:
    sys.path[:] = [*roots, *(entry for entry in sys.path if entry not in roots)]


def _bring_back(home: str) -> None:
    listed = lasting.of_rank(LIST)
    if listed and not os.path.exists(os.path.join(home, FILE)) and os.path.exists(listed):
        from .transfer.mirror import bring_back

        try:
            bring_back(Path(listed), Path(home))
        except (OSError, ValueError, KeyError) as cause:
            lasting.warnings.append(f"this host lacks the synced folders, so sync them again: {cause}")


def _home() -> str | None:
    scratch = os.environ.get("TPUKERNEL_SCRATCH")
    return scratch and os.path.join(os.path.realpath(scratch), FOLDER)


def roots() -> list[str]:
    """Those that are on the path, in its order."""
    home = _home()
    return [entry for entry in sys.path if home and isinstance(entry, str) and entry.startswith(home + os.sep)]


def put_on_path() -> None:
    if home := _home():
        _bring_back(home)
        for copy, (original, roots) in _read(home).items():
            from .transfer.sources import import_as

            import_as(Path(copy), Path(original))
            put_first(roots)
