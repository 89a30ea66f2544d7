"""In a program that the worker started: says that the guard does not see its launches."""

from __future__ import annotations

import os
import sys
from importlib import import_module

from ..import_hooks import after_import
from .peers import C10D

TOLD = "TPUKERNEL_TOLD_UNWATCHED"


def _tell(_: object) -> None:
    if TOLD in os.environ:
        return
    os.environ[TOLD] = "1"  # Its own children need not say so again.
    print(
        "tpukernel can't watch this program's launches, so it won't notice hosts that are out of step, or stop them "
        "together. `tpukernel run FILE.py` is watched.",
        file=sys.stderr,
    )


def install() -> None:
    if (
        os.environ.get("TPUKERNEL_HOSTS", "1") != "1"
        and os.environ.get("TPUKERNEL_GUARD") != "off"
        and TOLD not in os.environ
    ):
        after_import("jax", _tell)
        after_import("torch_xla", _tell)
        after_import(C10D, lambda _: import_module(".torch_groups", __package__).groups.on_join.append(_tell))
