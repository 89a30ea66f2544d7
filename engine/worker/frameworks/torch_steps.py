"""Tells the guard of `torch.distributed`'s collectives, each of which is a launch."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import FrameType
from typing import Any

from ..channel import channel
from ..compat import torch_collectives
from ..compat.torch_collectives import Collective, Hooks, collective_hooks
from ..interrupts import interrupts
from ..steps.guard import Guard, OutOfStep, default_mode
from ..steps.launches import MAIN, Mesh, Program, recorder
from .jax_watch import jax_watch
from .torch_claims import Claims
from .torch_groups import groups

# Between waits of this length an interrupt is heard.
WAIT = timedelta(seconds=0.2)
INTRODUCTIONS = 20.0
MOST_PROGRAMS = 4096
# Their collectives are no operators of `c10d`, or reach no other process.
UNWATCHED_BACKENDS = ("xla", "fake")

# By PyTorch's rank, the slice's.
slice_ranks: list[int] = []


def _introduce(store: Any, rank: int, size: int) -> list[int]:
    keys, deadline = [f"tpukernel/rank/{each}" for each in range(size)], time.monotonic() + INTRODUCTIONS
    store.set(keys[rank], os.environ["TPUKERNEL_RANK"])
    while not store.check(keys):
        if time.monotonic() > deadline:
            raise RuntimeError("the process group has members that are not this slice's workers")
        time.sleep(0.01)
    return [int(each) for each in store.multi_get(keys)]


def _wait(work: Any) -> None:
    """Gloo's own wait is deaf to interrupts. The caller's, which follows, raises what went wrong."""
    while True:
        try:
            work.wait(WAIT)
        except RuntimeError as error:
            if "Operation timed out" in str(error) and not work.is_completed():
                continue
        return


def _announce_writes(save: Callable[..., None]) -> Callable[..., None]:
    """`torch.save` opens its file in C++, where the guard would not hold a wrong checkpoint back."""

    @functools.wraps(save)
    def announced(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(f, str | os.PathLike):
            sys.audit("open", os.fspath(f), "wb", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        save(obj, f, *args, **kwargs)

    return announced


class TorchSteps:
    def __init__(self, guard: Guard) -> None:
        self._guard, self._has_begun = guard, False
        self._claims: Claims | None = None
        # Each group's mesh, and whether its backend is Gloo, by its name.
        self._meshes: dict[str, tuple[Mesh, bool]] = {}
        self._programs: dict[tuple[Mesh, str], Program] = {}
        # Those on which this host has refused a collective that others wait in.
        self._spoiled: set[Mesh] = set()
        # The main thread's launch that has started, and is counted once it has been waited for.
        self._open: Program | None = None
        self._of_backward: list[Any] = []

    def start(self) -> None:
        groups.on_join.append(self._join)

    def _join(self, world: str) -> None:
        dist = sys.modules["torch.distributed"]
        self._meshes, self._spoiled, self._claims, slice_ranks[:] = {}, set(), None, []
        if channel.forked or dist.get_backend() in UNWATCHED_BACKENDS:
            return
        if default_mode() != "off":
            torch_collectives.listeners[:] = [self._launch]
            collective_hooks.use(lambda hooks: self._meet(hooks, world))
        if not self._has_begun:
            self._has_begun = True
            self._guard.watch(self)
            if self.is_watching():
                torch: Any = sys.modules["torch"]
                torch.save = torch.serialization.save = _announce_writes(torch.serialization.save)
            jax_watch.also_ask(lambda: groups.is_joined() and dist.get_world_size() > 1)
        self._guard.report(only_news=True)
        jax_watch.look(memory=False)

    def _meet(self, hooks: Hooks, world: str) -> None:
        dist = sys.modules["torch.distributed"]
        slice_ranks[:] = _introduce(hooks.default_store(), dist.get_rank(), dist.get_world_size())
        self._claims = Claims(world) if world else None
        self._mesh_of(dist.group.WORLD)

    def _mesh_of(self, group: Any) -> tuple[Mesh, bool] | None:
        name, dist = group.group_name, sys.modules["torch.distributed"]
        if name not in self._meshes:
            try:
                ranks, backend = dist.get_process_group_ranks(group), dist.get_backend_config(group)
            except (KeyError, ValueError):  # It has been destroyed, and an old model still uses it.
                return None
            self._meshes[name] = recorder.mesh_of({slice_ranks[rank] for rank in ranks}, name), "gloo" in backend
        return self._meshes[name]

    def _program_of(self, collective: Collective) -> tuple[Program, Mesh, bool] | None:
        if not slice_ranks or (found := self._mesh_of(collective.group)) is None:
            return None
        mesh, key = found[0], (found[0], collective.signature)
        if key not in self._programs:
            if len(self._programs) >= MOST_PROGRAMS:
                self._programs.clear()
            fingerprint = int.from_bytes(hashlib.sha256(collective.signature.encode()).digest()[:8], "big")
            self._programs[key] = Program(collective.name, fingerprint, (), mesh)
        return self._programs[key], *found

    def _count(self, program: Program | None) -> None:
        if program is not None:
            try:
                recorder.record(program)
            except Exception as cause:
                collective_hooks.switch_off(cause)

    def _close(self) -> None:
        must_resume = interrupts.defer()
        program, self._open = self._open, None
        self._count(program)
        if must_resume:
            interrupts.resume()

    def _launch(self, collective: Collective, start: Callable[[], Any]) -> Any:
        found = None if channel.forked else collective_hooks.use(lambda _: self._program_of(collective))
        if found is None:
            return start()
        (program, mesh, is_gloo), is_main = found, threading.get_ident() == MAIN
        if is_main:
            self._close()
        # An interrupt between starting it and counting it would hide it.
        must_resume = interrupts.defer()
        try:
            self._refuse_if_different(collective, program, mesh)
            result = start()
            is_awaited = is_main and is_gloo and collective.waiter != "anyone"
            work = collective_hooks.use(lambda hooks: hooks.work_of(result)) if is_awaited else None
            if work is None:
                self._count(program)
                return result
            self._open = program
            if collective.waiter == "backward":
                self._of_backward.append(work)
                collective_hooks.use(lambda hooks: hooks.after_backward(self._end_backward))
                return result
        finally:
            if must_resume:
                interrupts.resume()
        self._await([work])
        return result

    def _refuse_if_different(self, collective: Collective, program: Program, mesh: Mesh) -> None:
        if self._claims is None or not mesh.is_shared:
            return
        agrees = self._claims.agrees(collective.group, str(mesh.id), program.fingerprint)
        if self._guard.mode != "on" or (agrees and mesh not in self._spoiled):
            return
        why = "an earlier collective of this process group differed between hosts"
        if mesh not in self._spoiled:
            why = "another host has started a different collective in its place"
            self._spoiled.add(mesh)
            self._count(program)  # So that the controller names the ranks and the lines.
        raise OutOfStep(
            f"this host did not start {collective.name}, because {why}. `%pxrestart` or `tpukernel restart` brings "
            "the hosts back in step (`--keep` keeps the variables)."
        )

    def _end_backward(self) -> None:
        works, self._of_backward = self._of_backward, []
        self._await(works)

    def _await(self, works: list[Any]) -> None:
        try:
            for work in works:
                _wait(work)
        except KeyboardInterrupt as interrupt:
            raise interrupt from None  # It came while a timeout of ours was being handled.
        finally:
            self._close()

    def is_watching(self) -> bool:
        return bool(torch_collectives.listeners) and collective_hooks() is not None

    def stop_watching(self, cause: Exception) -> None:
        collective_hooks.switch_off(cause)

    def process(self) -> None:
        return None

    def launching(self, frame: FrameType) -> Program | None:
        return self._open

    def is_about_to_launch(self, frame: FrameType) -> bool:
        return self._open is not None

    def is_certain(self, program: Program, frame: FrameType) -> bool:
        return True

    def end_cell(self) -> None:
        """A backward pass that raised has called nobody back."""
        self._of_backward = []
        self._close()

    def live_arrays(self) -> list[Any]:
        return []

    def stale_values(self, changed: dict[str, Any], variables: dict[str, Any]) -> Iterator[str]:
        kind = sys.modules["torch"].optim.Optimizer
        for holder, optimiser in variables.items():
            if not issubclass(type(optimiser), kind) or holder in changed or holder.startswith("_"):
                continue
            for name, old in changed.items():
                options = (option for group in optimiser.param_groups for option in group.items())
                key = next((key for key, value in options if value is old and type(old) is float), None)
                if key is not None:
                    yield (
                        f"the optimiser `{holder}` was made with the old `{name}`, and keeps it. "
                        f"Set `{key!r}` in each of `{holder}.param_groups`."
                    )
