"""Lets JAX and PyTorch find the other hosts with no arguments, in the worker and in a Python program that it starts."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from types import ModuleType

from ..compat.jax_cluster import COORDINATOR, PORT, describe_slice, keep_collectives_on_loopback, move_coordinator
from ..import_hooks import after_import, around_import

__all__ = ["C10D", "COORDINATOR", "PORT", "install"]

# Other modules take its functions by name as soon as it is imported.
C10D = "torch.distributed.distributed_c10d"


def _join_slice(jax: ModuleType) -> None:
    if not describe_slice():
        print(
            f"tpukernel can't tell this version of JAX about the slice. Call jax.distributed.initialize with "
            f"os.environ['{COORDINATOR}'], int(os.environ['TPUKERNEL_HOSTS']) and int(os.environ['TPUKERNEL_RANK']).",
            file=sys.stderr,
        )
    if os.environ.get(COORDINATOR, "").startswith("127."):
        keep_collectives_on_loopback()


def install() -> None:
    after_import(C10D, lambda c10d: import_module(".torch_groups", __package__).groups.install(c10d))
    around_import("torch_xla", lambda: import_module(".torch_xla_setup", __package__).importing())
    if COORDINATOR in os.environ:
        after_import("jax", _join_slice)
    elif PORT in os.environ:
        after_import("jax", lambda jax: move_coordinator())
