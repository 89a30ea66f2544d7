"""Makes a bare `init_process_group` join the slice, and lets a notebook or a script call it twice.

It sets none of PyTorch's variables, so `xla://` and `torchrun` find only what the user gave them.
"""

from __future__ import annotations

import functools
import inspect
import multiprocessing
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from . import slice_store
from .torch_xla_setup import own_port

# PyTorch's own, for all but NCCL.
DEFAULT_TIMEOUT = timedelta(minutes=30)
RESTART = "`%pxrestart` or `tpukernel restart` starts a fresh Python on every host"

Arguments = dict[str, Any]


def _is_for_the_slice(given: Arguments) -> bool:
    """Whether the user has left the rendezvous open."""
    is_open = "store" not in given and given.get("init_method", "env://") == "env://"
    has_own = os.environ.get("MASTER_ADDR") or given.get("backend") in ("mpi", "fake", "xla")
    return is_open and not has_own and slice_store.ADDRESS in os.environ


def _place(given: Arguments) -> tuple[int, int]:
    """The rank and the world's size."""
    rank = int(given.get("rank", os.environ.get("RANK", os.environ["TPUKERNEL_RANK"])))
    hosts = int(os.environ["TPUKERNEL_HOSTS"])
    size = int(given.get("world_size", os.environ.get("WORLD_SIZE", hosts)))
    if size == 1:
        return 0, 1
    if multiprocessing.parent_process() is not None or size != hosts:
        raise ValueError(
            f"a bare `init_process_group` joins the slice's {hosts} hosts, one process each. For other processes, "
            f'give `init_method="xla://"` under `torch_xla.launch`, or else set MASTER_ADDR to {slice_store.ADDRESS}, '
            "with MASTER_PORT, RANK and WORLD_SIZE."
        )
    if rank not in range(hosts):
        raise ValueError(f"rank {rank} is not one of the slice's {hosts} hosts. Leave it out, and each gets its own.")
    return rank, size


def _as_json(given: Arguments) -> Arguments:
    """Options that are objects, such as `pg_options`, are left out."""
    plain = {name: value for name, value in given.items() if isinstance(value, str | int)}
    ranks = {"ranks": list(map(int, given["ranks"]))} if "ranks" in given else {}
    return plain | ranks | ({"timeout": given["timeout"].total_seconds()} if "timeout" in given else {})


def _from_json(found: Arguments) -> Arguments:
    return found | ({"timeout": timedelta(seconds=found["timeout"])} if "timeout" in found else {})


class Groups:
    def __init__(self) -> None:
        # They are told of each new default group, with the name of its world if that is in the slice's store.
        self.on_join: list[Callable[[str], None]] = []
        self._given: Arguments | None = None
        self._world = ""
        self._is_the_slices = False
        # PyTorch names groups by counting, so making them again in order gives them their names again.
        self._subgroups: list[Arguments] = []

    def install(self, c10d: Any) -> None:
        def wrap(function: Any, through: Callable[[Any, Arguments], Any]) -> Any:
            signature = inspect.signature(function)

            @functools.wraps(function)
            def call(*args: Any, **kwargs: Any) -> Any:
                bound = signature.bind(*args, **kwargs).arguments
                given = (
                    each for each in bound.items() if not _is_default(each[1], signature.parameters[each[0]].default)
                )
                return through(function, dict(given))

            return call

        self._c10d = c10d
        c10d.init_process_group = wrap(c10d.init_process_group, self._init)
        c10d.new_group = wrap(c10d.new_group, self._new_group)
        if slice_store.ADDRESS in os.environ:
            slice_store.choose_interface(may_resolve=False)

    def _init(self, init: Any, given: Arguments) -> None:
        c10d, world, is_the_slices = self._c10d, "", _is_for_the_slice(given)
        is_again = c10d.is_initialized()
        if is_again and given != self._given:
            raise ValueError(
                "the default process group exists already, with other arguments, and the hosts keep it when a notebook "
                f"or a script starts again. Call `torch.distributed.destroy_process_group()` first, or {RESTART}."
            )
        meeting: Arguments = {}
        if is_the_slices:
            dist, (rank, size) = sys.modules["torch.distributed"], _place(given)
            store, timeout = dist.HashStore(), given.get("timeout", DEFAULT_TIMEOUT)
            if size > 1:
                store, world = slice_store.Rendezvous(timeout).meet(self._world if is_again else "")
                store = dist.PrefixStore(world, store)
                store.set_timeout(timeout)
            meeting = {"init_method": None, "store": store, "rank": rank, "world_size": size}
        if is_again and world == self._world:
            return
        if is_again:  # Another host has destroyed its own.
            c10d.destroy_process_group()
        with own_port(is_needed=str(given.get("init_method")).startswith("xla:")):
            init(**(given | meeting))
        self._given, self._world, self._is_the_slices, self._subgroups = given, world, is_the_slices, []
        for callback in self.on_join:
            callback(world)

    def _new_group(self, new_group: Any, given: Arguments) -> Any:
        group = new_group(**given)
        self._subgroups.append(_as_json(given))
        return group

    def is_joined(self) -> bool:
        return self._given is not None and bool(self._c10d.is_initialized())

    def can_be_made_again(self) -> bool:
        return self.is_joined() and self._is_the_slices

    def describe(self) -> Arguments | None:
        """What `make_again` takes, as JSON."""
        if self._given is None or not self.is_joined():
            return None
        given = {name: value for name, value in _as_json(self._given).items() if name != "rank"}
        # A rank of the user's choice may be another host's where this is read.
        is_in_order = self._c10d.get_rank() == int(os.environ["TPUKERNEL_RANK"]) or not self._world
        return {"default": given if self._is_the_slices and is_in_order else None, "others": self._subgroups}

    def make_again(self, found: Arguments) -> None:
        """Every host must call it."""
        if found["default"] is not None and (self.can_be_made_again() or not self.is_joined()):
            self._c10d.init_process_group(**((self._given or {}) if self.is_joined() else _from_json(found["default"])))
        if not self.is_joined():
            print(
                "Warning: the default process group is not made again, since it had a rendezvous of its own. Call "
                "`init_process_group`, and restore what needs it after that.",
                file=sys.stderr,
            )
            return
        if any(
            own.get("ranks") != saved.get("ranks") for own, saved in zip(self._subgroups, found["others"], strict=False)
        ):
            raise RuntimeError(f"the hosts have made other process groups than the save's. First, {RESTART}.")
        for given in found["others"][len(self._subgroups) :]:
            self._c10d.new_group(**_from_json(given))


def _is_default(value: object, default: object) -> bool:
    return value is default or (type(value) is type(default) and value == default)


groups = Groups()
