"""This host's side of the guard: it reports launches, and follows the controller's orders, from threads of its own.

`wire/protocol/src/steps.rs` has the messages.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
import zlib
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from ..channel import channel
from ..interrupts import interrupts
from . import ages, writes
from .frameworks import Framework, Frameworks
from .launches import MAIN, Mesh, Program, Site, hash_after, recorder
from .loops import enclosing
from .meeting import Boundary, Meeting
from .places import is_users, place, users_frame, whereabouts
from .scope import Scope
from .stopped import as_stopped, is_a_functions, stop

MODE = "TPUKERNEL_GUARD"
AUTOSAVE = "auto.copy"
PERIOD = 0.25
# A host that has launched this recently counts as looping, even in a loop that no launch has been traced to.
RECENT = 0.5
# How long a write waits for the controller to find the launches before it in step.
WRITE_PATIENCE = 5.0
MOST_TALLIED, MOST_VALUES = 32, 64


class OutOfStep(Exception):
    """The hosts have launched different programs, so what they computed since may be wrong."""


class Inside(NamedTuple):
    """A launch that blocks."""

    count_before: int
    program: Program
    place: str
    is_certain: bool


def default_mode() -> str:
    mode = os.environ.get(MODE, "").lower()
    return mode if mode in ("warn", "off") else "on"


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(MAIN or 0)


def _tell_missed(request: dict[str, Any]) -> None:
    why = "had left the boundary before the cell came, so it did not run there"
    channel.send(request["cell"], {"event": {"done": {"lost": why}}})


class Guard:
    def __init__(self, namespace: dict[str, Any], serve_inside: Callable[[dict[str, Any], Callable[[], None]], None]):
        """`serve_inside` runs a cell in the middle of another, and calls back just before it tells how that ended."""
        self._namespace, self._serve_inside = namespace, serve_inside
        self._frameworks = Frameworks()
        self._meeting = Meeting(self)
        self._lock = threading.RLock()
        self._cell, self._mode, self._is_running = 0, default_mode(), False
        self._sent: dict[str, Any] = {}
        self._asked: set[tuple[Mesh, int]] = set()
        self._total, self._moved = 0, 0.0  # The count of all launches, and when it was last seen to change.
        self._stuck_at: tuple[object, ...] = ()
        self._inside: Inside | None = None
        self._awaited: dict[Mesh, int] = {}
        self._news = threading.Event()
        self._is_broken = self._guards_writes = False
        self._given_up_until = 0.0
        self._snapshot: object = None
        self._outer: tuple[int, str, Callable[[], None]] | None = None  # The cell that another runs inside.
        recorder.attend = self._attend

    @property
    def mode(self) -> str:
        """The running cell's."""
        return self._mode

    def watch(self, framework: Framework) -> None:
        self._frameworks.append(framework)
        if len(self._frameworks) == 1:
            threading.Thread(target=self._keep_reporting, name="tpukernel-guard", daemon=True).start()
        self.report()

    def begin_cell(self, cell: int, mode: str | None) -> None:
        if self._sent.get("is_watching"):
            ages.note(self._frameworks.live_arrays(), self._cell)
        with self._lock:
            self._cell, self._mode, self._is_running, self._is_broken = cell, mode or default_mode(), True, False
            self._moved, self._awaited = 0.0, {}
            self._meeting.begin_cell()
            recorder.begin_cell()

    def end_cell(self) -> None:
        self._meeting.end_cell()
        if self._frameworks and self._is_running:
            self._frameworks.end_cell()
            self._drop_snapshot()
            self._inside = None
            self.report(is_final=True)
        self._is_running = False

    def _keep_reporting(self) -> None:
        while True:
            time.sleep(PERIOD)
            recorder.wants_attention = True
            try:
                self._look_inside()
                self._answer_marks()
                self.report(only_news=True)
            except Exception as cause:  # Silence would pass for being in step.
                self._frameworks.stop_watching(cause)

    def _look_inside(self) -> None:
        """A launch is counted when it returns. One that waits for other hosts may never."""
        frame, total = _main_frame(), self._count_all()
        at = (frame.f_code, frame.f_lasti, total) if frame and self._is_running else ()
        if at != self._stuck_at:
            self._stuck_at, self._inside = at, None
        elif frame and at and self._inside is None:
            (program, is_certain), own = self._frameworks.launching(frame) or (None, False), users_frame(frame)
            if program is not None and program.mesh is not None:
                inside = Inside(program.mesh.count, program, place(own.f_code, own.f_lineno), is_certain)
                self._inside = inside if self._count_all() == total else None

    def _count_all(self) -> int:
        return sum(mesh.count for mesh in list(recorder.meshes.values()))

    def _attend(self, mesh: Mesh, launching: FrameType) -> None:
        recorder.wants_attention = False
        self._drop_snapshot()
        if not self._guards_writes and mesh.is_shared:
            self._guards_writes = True
            writes.before_each(self._await_agreement)
        self._answer_marks()
        if self._meeting.after_launch(mesh, launching) or self._asked:
            recorder.wants_attention = True

    def report(self, *, only_news: bool = False, is_final: bool = False) -> None:
        with self._lock:
            state = self._state()
            values = self._new_values(is_final) if state["is_watching"] else []
            # A cell that has launched nothing has nothing to add to what the controller knows.
            is_news = values or {**state, "cell": 0} != {**self._sent, "cell": 0}
            has_launched = any(mesh["in_cell"] for mesh in state["meshes"])
            if is_news or not (only_news or (is_final and not has_launched)):
                self._sent = state
                channel.send(0, {"steps": {"state": {**state, "values": values, "is_final": is_final}}})

    def _state(self) -> dict[str, Any]:
        now, total = time.monotonic(), self._count_all()
        if total != self._total:
            self._total, self._moved = total, now
        process, world = self._frameworks.process() or (None, "")
        meshes = sorted(recorder.meshes.copy().values(), key=lambda mesh: mesh is not recorder.latest)
        is_watching, current = self._frameworks.is_watching(), self._meeting.round
        is_meeting = current is not None and current.phase in ("held", "coming")
        return {
            "is_watching": is_watching,
            "guard": self._mode,
            "process": process,
            "world": world,
            "cell": self._cell,
            "meshes": [self._tally(mesh) for mesh in meshes if is_watching],
            "round": current and {"number": current.number, "phase": current.phase},
            "is_looping": is_meeting and (now - self._moved < RECENT or self._is_in_a_loop()),
        }

    def _is_in_a_loop(self) -> bool:
        """A SIGINT at the end of a loop's first compilation would let some hosts launch, and others not."""
        frame = _main_frame()
        if frame is None:
            return False
        return self._meeting.is_in_a_loop(frame) or (
            self._frameworks.is_about_to_launch(frame) and bool(enclosing(frame))
        )

    def _inside_after(self, mesh: Mesh, count: int) -> Inside | None:
        inside = self._inside
        return inside if inside and (inside.count_before, inside.program.mesh) == (count, mesh) else None

    def _as_launch(self, inside: Inside) -> dict[str, Any]:
        earlier = [site for site in list(recorder.sites.values()) if site.program.name == inside.program.name]
        times = sum(site.times for site in earlier if place(site.code, site.line) == inside.place)
        return {"name": inside.program.name, "place": inside.place, "times": times + 1}

    def _tally(self, mesh: Mesh) -> dict[str, Any]:
        count = mesh.count
        last, inside = mesh.site_at(count), self._inside_after(mesh, count)
        return {
            "mesh": mesh.id,
            "processes": mesh.processes,
            "is_of_ranks": mesh.is_of_ranks,
            "count": count,
            "hash": mesh.hash_at(count) or 0,
            "in_cell": count - mesh.count_at_start,
            "last": last and last.as_launch(),
            "inside": inside and self._as_launch(inside),
            "is_background": mesh.thread != MAIN and mesh.thread in sys._current_frames(),
            "awaited": awaited if (awaited := self._awaited.get(mesh, 0)) > mesh.agreed else None,
        }

    def _new_values(self, is_final: bool) -> list[dict[str, Any]]:
        sites = [site for site in list(recorder.sites.values()) if site.marks and site.program.processes]
        news = [
            site
            for site in sites
            if site.reported != site.digest or (is_final and site.digest != site.program.fingerprint)
        ]
        return [self._values_of(site, is_final) for site in news[: None if is_final else MOST_VALUES]]

    def _values_of(self, site: Site, is_final: bool) -> dict[str, Any]:
        # While the cell runs, the count and the digest can't be read as a pair.
        marks = [*site.marks, (site.times, site.digest)] if is_final else site.marks
        site.reported, launch = marks[-1][1], site.as_launch()
        call = f"{launch['name']} {launch['place']} {site.offset} {site.order} {site.program.processes}"
        return {"call": zlib.crc32(call.encode()), "name": launch["name"], "place": launch["place"], "digests": marks}

    def _answer_marks(self) -> None:
        if not self._asked:
            return
        with self._lock:
            for mesh, count in list(self._asked):
                if (mark := self._mark(mesh, count)) is not None:
                    self._asked.remove((mesh, count))
                    self.report(only_news=True)  # A mark is judged beside the state.
                    sites = [site for site in list(recorder.sites.values()) if site.program.mesh is mesh]
                    in_cell = [site.as_launch() for site in sites[-MOST_TALLIED:]]
                    channel.send(0, {"steps": {"mark": {**mark, "mesh": mesh.id, "count": count, "in_cell": in_cell}}})

    def _mark(self, mesh: Mesh, count: int) -> dict[str, Any] | None:
        if count <= mesh.count:
            last, following = (site and site.as_launch() for site in map(mesh.site_at, (count, count + 1)))
            return {"hash": mesh.hash_at(count), "launch": last, "next": following}
        # Programs that differ may wait for each other for good.
        inside, before = self._inside_after(mesh, count - 1), mesh.hash_at(count - 1)
        if inside is None or before is None or not inside.is_certain:
            return None
        return {"hash": hash_after(before, inside.program), "launch": self._as_launch(inside), "next": None}

    def obey(self, order: str, detail: dict[str, Any]) -> None:
        """Takes an order of the controller's, on the thread that listens for them."""
        mesh = recorder.meshes.get(detail.get("mesh", -1))
        if order == "mark" and mesh is None:  # This host has not even compiled for that mesh.
            if detail["count"] == 0:
                channel.send(0, {"steps": {"mark": {**detail, "hash": 0}}})
        elif order == "mark" and mesh is not None:
            with self._lock:
                self._asked.add((mesh, detail["count"]))
            recorder.wants_attention = True
            self._answer_marks()
        elif order == "agreed" and mesh is not None:
            mesh.agreed = max(mesh.agreed, detail["count"])
            self._news.set()
        elif order == "forget" and mesh is not None:
            mesh.forget(detail["count"])
            self.report()
        elif order == "broken" and detail["cell"] in (self._cell, self._outer and self._outer[0]):
            self._is_broken = True
            self._news.set()
        elif order == "locate" and self._is_running and (frame := _main_frame()) and is_users(users_frame(frame)):
            channel.send(0, {"steps": {"place": whereabouts(frame)}})
        elif order == "hold":
            self._meeting.hold(detail["round"])
            self.report()
        elif order in ("meet", "stop", "release"):
            self._meeting.tell(detail["round"], order, detail.get("at"))
        elif order == "run" and not self._meeting.tell(detail["round"], order, detail):
            _tell_missed(detail)
        elif order == "interrupt" and self._meeting.is_inside and detail["cell"] == self._cell:
            interrupts.meant_for_inner = True
            signal.pthread_kill(MAIN or 0, signal.SIGINT)

    def _await_agreement(self) -> None:
        """Holds a write back until the launches before it are known to be in step, so that no checkpoint is wrong."""
        is_watched = self._mode == "on" and self._is_running and self._sent.get("is_watching")
        if not is_watched or channel.forked or interrupts.is_deferring():
            return
        meshes = [mesh for mesh in list(recorder.meshes.values()) if mesh.count > max(mesh.agreed, mesh.count_at_start)]
        awaited = {mesh: mesh.count for mesh in meshes if mesh.is_shared}
        deadline = time.monotonic() + WRITE_PATIENCE
        if awaited and not self._is_broken and time.monotonic() > self._given_up_until:
            with self._lock:
                self._awaited.update((mesh, max(count, self._awaited.get(mesh, 0))) for mesh, count in awaited.items())
                self.report()
            while not self._is_broken and any(mesh.agreed < count for mesh, count in awaited.items()):
                if time.monotonic() > deadline:
                    self._given_up_until = deadline + 10 * WRITE_PATIENCE
                    break
                self._news.wait(0.02)
                self._news.clear()
        if self._is_broken:
            raise OutOfStep("the hosts are out of step, so this cell writes no more files")

    def stop_at(self, boundary: Boundary) -> BaseException:
        return stop(boundary.frame, boundary.loop, boundary.generators, self._namespace)

    def run_at(self, boundary: Boundary, request: dict[str, Any]) -> None:
        with self._lock:
            # Several cells may run at one boundary.
            self._outer = self._outer or (self._cell, self._mode, recorder.set_aside())
            self._cell, self._mode = request["cell"], request.get("guard") or self._outer[1]
            recorder.begin_cell()
        if request["task"].get("call", {}).get("name") == AUTOSAVE:
            with as_stopped(boundary.frame, boundary.generators, self._namespace):
                return self._serve_inside(request, lambda: self.report(is_final=True))
        scope = Scope(boundary, self._namespace)

        def finish() -> None:
            changed, variables = scope.changed(), dict(self._namespace)
            self.report(is_final=True)
            scope.close()
            if changed:
                for warning in self._frameworks.stale_values(changed, variables):
                    print(f"Warning: {warning}", file=sys.stderr)

        self._serve_inside(request, finish)

    def go_on_from(self, boundary: Boundary, missed: list[dict[str, Any]]) -> None:
        for request in missed:
            _tell_missed(request)
        with self._lock:
            if self._outer is not None:
                (self._cell, self._mode, resume), self._outer = self._outer, None
                resume()
        if sys.version_info < (3, 13) and is_a_functions(boundary.frame):
            self._snapshot = boundary.frame
        self.report()

    def _drop_snapshot(self) -> None:
        """Before Python 3.13, reading a frame's locals leaves a copy, which would keep that step's model in memory."""
        frame, self._snapshot = self._snapshot, None
        if isinstance(frame, FrameType):
            frame.f_locals.clear()
