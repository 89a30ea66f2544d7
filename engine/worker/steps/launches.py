"""The count and the running hash of this host's launches, for each set of hosts that shares a mesh."""

from __future__ import annotations

import sys
import zlib
from array import array
from collections.abc import Callable, Collection
from threading import get_ident, main_thread
from types import CodeType, FrameType
from typing import Any

from .places import place, users_frame

# The launches that are remembered, to find the first one that differs. Hosts compare about four times a second.
KEPT = 1 << 14
SLOT = KEPT - 1
MODULUS, MULTIPLIER = (1 << 61) - 1, 0x1F3D5B79A2C4E687
MOST_SITES = 4096
# Hosts have run a line different numbers of times when they report, so they also give its digest at round numbers.
MARK_EVERY, MARKS = 16, 6

MAIN = main_thread().ident


def as_runs(numbers: Collection[int]) -> str:
    """`0-3,8-8`"""
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    return ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))


class Mesh:
    """A set of processes that launch together."""

    def __init__(self, processes: Collection[int], group: str | None = None) -> None:
        """A process `group` has an order of its own, whatever others its members are in. They go by their ranks."""
        self.processes, self.is_of_ranks = as_runs(processes), group is not None
        self.is_shared = len(processes) > 1
        self.id = zlib.crc32((self.processes if group is None else f"{self.processes} {group}").encode())
        self.count = 0
        self.count_at_start = 0  # Of the cell.
        self.agreed = 0  # The controller has found all hosts equal up to here.
        self.forgotten = 0
        self.thread: int | None = MAIN  # Of the last launch.
        self.hashes = array("Q", bytes(8 * KEPT))
        self.sites: list[Site | None] = [None] * KEPT

    def remembers(self, count: int) -> bool:
        # The margin is for launches that come while another thread reads.
        return max(self.forgotten, self.count - KEPT + 1024) <= count <= self.count

    def hash_at(self, count: int) -> int | None:
        return self.hashes[count & SLOT] if self.remembers(count) else None

    def site_at(self, count: int) -> Site | None:
        return self.sites[count & SLOT] if count and self.remembers(count) else None

    def forget(self, count: int) -> None:
        """Starts the hash afresh, after the user has dismissed a difference."""
        if count == self.count:
            self.hashes[count & SLOT], self.forgotten, self.agreed = 0, count, count


class Program:
    """A compiled program that spans hosts. It has a `mesh` if running it is a launch."""

    __slots__ = ("fingerprint", "mesh", "name", "processes")

    def __init__(self, name: str, fingerprint: int, processes: Collection[int], mesh: Mesh | None) -> None:
        self.name, self.fingerprint, self.mesh = name, fingerprint % MODULUS, mesh
        self.processes = as_runs(processes) if len(processes) > 1 else None


def hash_after(before: int, program: Program) -> int:
    return (before * MULTIPLIER + program.fingerprint) % MODULUS


class Site:
    """One call in the user's code, and a program that it has run in this cell."""

    __slots__ = ("code", "digest", "line", "marks", "offset", "order", "program", "reported", "times")

    def __init__(self, code: CodeType, offset: int, line: int, program: Program, order: int) -> None:
        self.code, self.offset, self.line, self.program = code, offset, line, program
        self.order = order  # How many other programs of its name the call had run before.
        self.times = 0
        self.reported: int | None = None  # The digest.
        self.digest = program.fingerprint  # And of the host values that it was given.
        self.marks: list[tuple[int, int]] = []

    def as_launch(self) -> dict[str, Any]:
        return {"name": self.program.name, "place": place(self.code, self.line), "times": self.times}


class Recorder:
    def __init__(self) -> None:
        self.meshes: dict[int, Mesh] = {}
        self.latest: Mesh | None = None
        self.sites: dict[tuple[int, int, Program], Site] = {}
        self.calls: dict[tuple[int, int, str], int] = {}
        # The host values on their way into the main thread's next program, and the framework's checksum of them. That
        # is told whether this is the call's first time, when it may wait for a device.
        self.values: list[Any] = []
        self.checksum: Callable[[list[Any], bool], int] = lambda values, is_first: 0
        # Any thread may ask that the main thread's next launch calls `attend`.
        self.wants_attention = True
        self.attend: Callable[[Mesh, FrameType], None] = lambda mesh, frame: None

    def mesh_of(self, processes: Collection[int], group: str | None = None) -> Mesh:
        mesh = Mesh(processes, group)
        return self.meshes.setdefault(mesh.id, mesh)

    def begin_cell(self) -> None:
        self.sites, self.calls, self.values, self.wants_attention = {}, {}, [], True
        for mesh in list(self.meshes.values()):
            mesh.count_at_start = mesh.count

    def set_aside(self) -> Callable[[], None]:
        """Returns what goes on with this cell, after another has run inside it."""
        sites, calls, starts = (
            self.sites,
            self.calls,
            {mesh: mesh.count_at_start for mesh in list(self.meshes.values())},
        )

        def resume() -> None:
            self.sites, self.calls = sites, calls
            for mesh in list(self.meshes.values()):
                mesh.count_at_start = starts.get(mesh, 0)

        return resume

    def _add_site(self, key: tuple[int, int, Program], frame: FrameType) -> Site:
        if len(self.sites) >= MOST_SITES:  # A loop that compiles or evaluates new code each time.
            self.sites, self.calls = {}, {}
        code, offset, program = key
        call = (code, offset, program.name)
        earlier = self.calls.get(call, 0)
        site = self.sites[key] = Site(frame.f_code, offset, frame.f_lineno, program, earlier)
        self.calls[call] = earlier + 1
        return site

    def record(self, program: Program) -> None:
        """The framework calls this, from a function of its own, just after it has run a program."""
        caller = sys._getframe(1)
        frame = users_frame(caller.f_back or caller)
        key, thread = (id(frame.f_code), frame.f_lasti, program), get_ident()
        site = self.sites.get(key)
        if site is None:
            site = self._add_site(key, frame)
        site.times = times = site.times + 1

        mesh = program.mesh
        if mesh is not None:
            count = mesh.count + 1
            slot, hashes = count & SLOT, mesh.hashes
            hashes[slot] = hash_after(hashes[slot - 1], program)
            mesh.sites[slot], mesh.thread, self.latest = site, thread, mesh
            mesh.count = count
        if thread != MAIN:
            return
        if self.values:
            values, self.values = self.values, []
            site.digest = (site.digest * MULTIPLIER + self.checksum(values, times == 1)) % MODULUS
        if times < MARK_EVERY or not times % MARK_EVERY:
            site.marks = [*(site.marks[:1] + site.marks[1:][2 - MARKS :]), (times, site.digest)]
        if self.wants_attention and mesh is not None:
            self.attend(mesh, caller)


recorder = Recorder()
