"""What torch_xla has no public name for: the function under both of its launchers, and the state of its runtime."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .probes import probe


@probe("torch_xla", '`launch` needs `start_method="fork"` in a cell, and on tpu7x `--env TPU_PROCESS_ADDRESSES=`')
def spawn_wrapper() -> Callable[[Callable[[Any], Any]], None]:
    pjrt: Any = sys.modules["torch_xla._internal.pjrt"]
    if list(inspect.signature(pjrt.spawn).parameters) != ["fn", "nprocs", "start_method", "args"]:
        raise TypeError("`spawn` has other parameters")
    return lambda wrap: setattr(pjrt, "spawn", wrap(pjrt.spawn))


@probe("torch_xla", "tpukernel can't tell whether XLA has started, and gives no out-of-step warning")
def runtime_reader() -> Callable[[], bool]:
    has_started: Callable[[], bool] = sys.modules["torch_xla"]._XLAC._xla_runtime_is_initialized
    return has_started


class Shards(NamedTuple):
    """None of these runs a graph or needs another host."""

    are_pending: Callable[[list[Any]], list[bool]]
    # XLA's text for a tensor's sharding, which is empty if it has none.
    spec: Callable[[Any], str]
    # For each tensor, its local shards on the CPU, padded, each with its device's name.
    read: Callable[[list[Any]], list[list[tuple[Any, str]]]]
    # From local shards, a sharding and the whole shape.
    assemble: Callable[[list[Any], Any, Any], Any]
    local_devices: Callable[[], list[str]]


@probe("torch_xla", "tensors can't be read under SPMD")
def shard_access() -> Shards:
    core = sys.modules["torch_xla"]._XLAC
    pending, spec = core._check_tensor_need_materialization, core._get_xla_sharding_spec
    return Shards(
        pending, spec, core._get_local_shards, core._global_tensor_from_cpu_shards, core._xla_get_runtime_devices
    )
