"""The worker's side of `spawn_child.py`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..import_hooks import after_import
from .probes import Probe, require

LOSS = "a child that `multiprocessing` spawns runs the host's file in place of the script that was sent"


def install(current_script: Callable[[], tuple[str, str] | None]) -> None:
    def prepare_children(spawn: ModuleType) -> None:
        from . import spawn_child

        require(spawn, "get_preparation_data", "prepare", "old_main_modules")
        importer: Any = __spec__.loader
        sources = {path: importer.source(path) for path in (spawn_child.THIS, spawn_child.FRESH_IMPORTS)}
        spawn_child.prepare_children(spawn, sources, current_script)
        # What children send back names this module. It may still be the one from before IPython started.
        sys.modules["__mp_main__"] = sys.modules["__main__"]

    # The second is the fork of it that `datasets` and `pathos` use.
    for name in ("multiprocessing.spawn", "multiprocess.spawn"):
        after_import(name, lambda spawn: Probe("Python", LOSS, lambda: prepare_children(spawn))())
