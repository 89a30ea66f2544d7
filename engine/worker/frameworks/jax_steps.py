"""Tells the guard of JAX's launches."""

from __future__ import annotations

import os
import re
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

from ..compat import jax_launches
from ..compat.jax_launches import Compilation, launch_hooks
from ..compat.jax_state import backend_reader, coordinator_reader
from ..steps import captured, shelter
from ..steps.callee import callee
from ..steps.guard import Guard, default_mode
from ..steps.launches import MAIN, Mesh, Program, recorder
from ..steps.places import outwards, users_frame

COMMUNICATES = re.compile(
    r" (?:all-reduce|all-gather|(?:ragged-)?all-to-all|reduce-scatter|collective-[a-z]+|send|recv)(?:-start)?\("
    r'|has_communication\\?": ?true'  # A Pallas kernel's own word for it.
)
# Of each end of a host value.
CHECKED_BYTES = 8 << 10
LARGEST_READ_FROM_DEVICE = 1 << 20
MOST_VALUES = 256
TEST_PATIENCE = 20.0
# From the end of a compilation to its first launch.
AFTER_COMPILING = 0.5


def _is_a_launch(hlo: str) -> bool:
    """A program that neither communicates nor donates may run on one host alone, as in `print(loss * 2)`."""
    header = hlo.partition("\n")[0]
    return "input_output_alias=" in header or "buffer_donor=" in header or COMMUNICATES.search(hlo) is not None


class JaxSteps:
    def __init__(self, jax: ModuleType) -> None:
        self._jax = jax
        self._programs: dict[tuple[str, int], Program] = {}
        # A program of each name for each mesh that one launches on. The mesh is `None` for those that are no launch.
        self._by_name: dict[str, dict[Mesh | None, Program | None]] = {}
        self._test: threading.Thread | None = None
        self._test_program = Program("test", 0, (), Mesh(()))

    @property
    def _numpy(self) -> ModuleType:
        return sys.modules["numpy"]

    def start(self, guard: Guard) -> None:
        if default_mode() != "off":
            jax_launches.listeners[:] = self._take_compilation, recorder.record, self._note_value
            recorder.checksum = self._checksum
            launch_hooks.use(lambda hooks: shelter.install(hooks.sheltered))
        guard.watch(self)

    def is_watching(self) -> bool:
        return bool(jax_launches.listeners) and launch_hooks() is not None

    def stop_watching(self, cause: Exception) -> None:
        launch_hooks.switch_off(cause)

    def process(self) -> tuple[int, str] | None:
        backend = backend_reader.use(lambda read: read())
        if backend is None:
            return None
        world = coordinator_reader.use(lambda read: read()) or os.environ.get("TPU_WORKER_HOSTNAMES", "")
        return backend.process_index(), f"{zlib.crc32(world.encode()):x}"

    def launching(self, frame: FrameType) -> Program | None:
        hooks = launch_hooks() if self.is_watching() else None
        if hooks is None:
            return None
        entered: Program | None = next(filter(None, map(hooks.entered, outwards(frame))), None)
        name = None if entered else jax_launches.jitted_name(callee(frame))
        if name is None:
            return entered
        name, own = re.sub(r"[^\w.-]", "_", name).strip("_"), users_frame(frame)
        here = (site for site in list(recorder.sites.values()) if (site.code, site.offset) == (own.f_code, own.f_lasti))
        ran_here = {site.program for site in here if site.program.name.strip("_") == name}
        if len(ran_here) == 1:
            return ran_here.pop()
        named = self._by_name.get(name, {}).copy()
        if None in named:  # It may well be the one that runs on this host alone.
            return None
        return next(iter(named.values())) if len(named) == 1 else named.get(recorder.latest)

    def is_about_to_launch(self, frame: FrameType) -> bool:
        hooks = launch_hooks() if self.is_watching() else None
        if hooks is None:
            return False
        is_compiling = time.monotonic() < hooks.last_compiling() + AFTER_COMPILING
        return is_compiling or any(map(hooks.entered, outwards(frame)))

    def is_certain(self, program: Program, frame: FrameType) -> bool:
        hooks, name = launch_hooks(), program.name.strip("_")
        if hooks is not None and program in map(hooks.entered, outwards(frame)):
            return True
        namesakes = [each for each, _ in list(self._programs) if each.strip("_") == name]
        return len(namesakes) == 1 and None not in self._by_name.get(name, ())

    def stale_values(self, changed: dict[str, Any], variables: dict[str, Any]) -> Iterator[str]:
        return captured.warnings(changed, variables, jax_launches.compiled_function)

    def live_arrays(self) -> list[Any]:
        return [] if backend_reader.use(lambda read: read()) is None else list(sys.modules["jax"].live_arrays())

    def end_cell(self) -> None:
        if self._test is None and self.is_watching() and self.process() is not None:
            self._test_hooks()

    def _take_compilation(self, compilation: Compilation) -> Program | None:
        if threading.current_thread() is self._test:
            _is_a_launch(compilation.hlo())
            return self._test_program if compilation.fingerprint() else None
        if self._test is None:
            self._test_hooks()
        spans_hosts, program = len(compilation.processes) > 1, None
        # Where JAX has one process there is nothing to compare, but a loop is still stopped at a boundary.
        is_a_launch = (spans_hosts or compilation.is_alone) and _is_a_launch(compilation.hlo())
        if spans_hosts or is_a_launch:
            fingerprint = compilation.fingerprint() if spans_hosts else 0
            mesh = recorder.mesh_of(compilation.processes) if is_a_launch else None
            new = Program(compilation.name, fingerprint, compilation.processes, mesh)
            program = self._programs.setdefault((compilation.name, fingerprint), new)
        self._by_name.setdefault(compilation.name.strip("_"), {})[program.mesh if program else None] = program
        return program

    def _test_hooks(self) -> None:
        """On a thread of its own, which has none of the user's contexts, such as a mesh or a trace."""
        self._test = threading.Thread(target=launch_hooks.use, args=[self._run_test], daemon=True)
        self._test.start()
        self._test.join(TEST_PATIENCE)

    def _run_test(self, hooks: jax_launches.Hooks) -> None:
        jax, mesh, calls = self._jax, self._test_program.mesh, hooks.shard_args_calls()

        def tpukernel_test(x: Any) -> Any:
            return x + x

        with jax.disable_jit(False), jax.transfer_guard("allow"):
            function, argument = jax.jit(tpukernel_test), self._numpy.float32(1)
            for _ in range(3):  # The first takes the slow path.
                function(argument)
        if mesh is None or mesh.count != 3:
            raise RuntimeError(f"its test saw {mesh and mesh.count} of 3 launches")
        if hooks.shard_args_calls() == calls:
            raise RuntimeError("its test saw no argument")

    def _note_value(self, value: Any) -> None:
        is_global = isinstance(value, self._jax.Array) and not value.is_fully_addressable
        if not is_global and threading.get_ident() == MAIN and len(recorder.values) < MOST_VALUES:
            recorder.values.append(value)

    def _checksum(self, values: list[Any], is_first: bool) -> int:
        checksum = 0
        for value in values:
            if isinstance(value, int | float | complex):
                checksum = zlib.crc32(repr(value).encode(), checksum)
                continue
            if isinstance(value, self._jax.Array):
                # Reading one waits for its device.
                value = jax_launches.key_bits(value)
                if not is_first or value.is_deleted() or value.nbytes > LARGEST_READ_FROM_DEVICE:
                    continue
                with self._jax.transfer_guard("allow"):
                    value = self._numpy.asarray(value)
            array = self._numpy.asarray(value)
            if array.nbytes > 2 * CHECKED_BYTES:
                count, flat = (
                    CHECKED_BYTES // array.itemsize,
                    array.reshape(-1) if array.flags.c_contiguous else array.flat,
                )
                checksum, array = zlib.crc32(flat[:count].tobytes(), checksum), flat[-count:]
            if not array.dtype.hasobject:
                checksum = zlib.crc32(array.tobytes(), checksum)
        return checksum
