"""Lets `torch_xla.launch` and `xla://` work where the slice's variables, or a cell's functions, would stop them."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..compat.torch_xla_runtime import spawn_wrapper

APART = (
    "Warning: without TPUs, torch_xla makes each host a world of its own, so `xm.all_reduce`, SPMD and `xla://` cross "
    'no hosts. `init_process_group("gloo")` does join them.'
)


def is_on_cpus() -> bool:
    return os.environ.get("PJRT_DEVICE") == "CPU"


def has_other_hosts() -> bool:
    return os.environ.get("TPUKERNEL_HOSTS", "1") != "1"


def _for_one_process_a_host() -> list[str]:
    """Some Kubernetes hosts have these. torch_xla sets its own, for each chip, only if they are unset."""
    port, names = os.environ.get("TPU_PROCESS_PORT"), os.environ.get("TPU_WORKER_HOSTNAMES", "").split(",")
    is_so = os.environ.get("TPU_PROCESS_ADDRESSES") == ",".join(f"{name}:{port}" for name in names)
    return ["TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT"] if is_so else []


@contextlib.contextmanager
def _without(names: list[str]) -> Iterator[None]:
    before = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(before)


@contextlib.contextmanager
def own_port(*, is_needed: bool) -> Iterator[None]:
    """Worlds of one may share a machine, where `xla://` would give all their stores one port."""
    is_ours = is_needed and is_on_cpus() and "MASTER_PORT" not in os.environ
    if is_ours:
        os.environ["MASTER_PORT"] = "0"
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop("MASTER_PORT", None)


class _ByValue:
    """A spawned process has no cells to find a function in."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        try:
            import cloudpickle

            self._reduced = cloudpickle.loads, (cloudpickle.dumps(lambda index: function(index, *arguments)),)
        except Exception as cause:  # A value's own way to pickle can raise anything.
            raise TypeError(
                f"`launch` can't send a cell's function to its processes: {type(cause).__name__}: {cause}. Make what "
                'it uses inside it, or pass `start_method="fork"`, or run it as a script with `tpukernel run`.'
            ) from None

    def __reduce__(self) -> Any:
        return self._reduced


def _wrap(spawn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(spawn)
    def spawn_on_the_slice(fn: Any, nprocs: int | None = None, start_method: str = "spawn", args: Any = ()) -> Any:
        is_in_a_cell = not hasattr(sys.modules["__main__"], "__file__")
        if is_in_a_cell and nprocs is None and start_method != "fork":
            fn, args = _ByValue(fn, args), ()
        with _without(_for_one_process_a_host()), own_port(is_needed=True):
            return spawn(fn, nprocs, start_method, args)

    return spawn_on_the_slice


@contextlib.contextmanager
def importing() -> Iterator[None]:
    if "TPUKERNEL_JAX_COORDINATOR" in os.environ:  # The slice has no chips.
        os.environ.setdefault("PJRT_DEVICE", "CPU")
        # A local slice's machine may have some all the same, and then torch_xla must learn their generation.
        if glob.glob("/dev/accel[0-9]*") + glob.glob("/dev/vfio/[0-9]*") and "TPU_ACCELERATOR_TYPE" not in os.environ:
            os.environ.pop("TPU_SKIP_MDS_QUERY", None)
    if os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":  # `torchrun` has started a process for each chip.
        for name in _for_one_process_a_host():
            del os.environ[name]
    yield
    spawn_wrapper.use(lambda replace: replace(_wrap))
    if is_on_cpus() and has_other_hosts() and sys.modules["multiprocessing"].current_process().name == "MainProcess":
        print(APART, file=sys.stderr)
