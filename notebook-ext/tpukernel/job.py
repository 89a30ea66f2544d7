"""Waiting for one job of the bridge: showing its output, and passing the user's answers and interrupts on."""

from __future__ import annotations

import bisect
import getpass
import itertools
import queue
import signal
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from .bridge import Bridge, Buffers
from .cell import Cell
from .errors import error_from, interruption
from .screens import Screen, as_message
from .waiting import kernel_is_leaving, on_interrupt, take

# A bridge that takes this long to confirm an interrupt is frozen, so the next one gives up on it.
CONFIRMED_WITHIN = 2

# Takes a cell that the slice has just accepted, and what `--out` and `--local` ask for.
InNotebook = Callable[[Cell, dict[str, Any]], None]


class Job:
    """The bridge keeps it for as long as its cells can have output, so by then it must keep nothing else alive."""

    def __init__(
        self, bridge: Bridge, screen: Screen | None, make_cell: Callable[[dict[str, Any]], Cell], upload: Buffers
    ) -> None:
        self._bridge = bridge
        self._screen = screen
        self._upload = [memoryview(buffer) for buffer in upload]
        self._upload_ends = list(itertools.accumulate(view.nbytes for view in self._upload))
        self._news: queue.SimpleQueue[tuple[str, Any, list[memoryview]]] = queue.SimpleQueue()
        # Guards the moment at which the user stops waiting. Then `_make_cell` goes.
        self._lock = threading.Lock()
        self._make_cell: Callable[[dict[str, Any]], Cell] | None = make_cell
        self._cells: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()
        self._unconfirmed_since: float | None = None
        self._was_interrupted = False
        self._number = bridge.listen(self._hear)

    def _hear(self, kind: str, body: Any, buffers: list[memoryview]) -> None:
        if kind == "outputs":
            self._take_outputs(self._cells.get(body["cell"]), body["outputs"], body["shown"])
        elif kind == "upload":
            self._bridge.send(self._number, {"uploaded": {}}, self._stretch(**body))
        elif kind == "interrupted":
            self._unconfirmed_since = None
        elif kind in ("ended", "lost"):
            if cell := self._cells.get(body["cell"]):
                cell._end(body if kind == "ended" else error_from(body["error"]))
        else:
            if kind == "failed":
                for cell in list(self._cells.values()):
                    cell._end(body)
            with self._lock:
                if self._make_cell is None:
                    return
                if kind == "accepted":
                    self._cells[body["cell"]] = cell = self._make_cell(body)
                    body = cell, body["in_notebook"]
                self._news.put((kind, body, buffers))

    def _stretch(self, start: int, end: int) -> list[memoryview]:
        """It is empty once the user has stopped waiting, since the values may then change."""
        views, ends, parts = self._upload, self._upload_ends, []
        for number in range(bisect.bisect_right(ends, start), min(bisect.bisect_left(ends, end) + 1, len(views))):
            if (view := views[number]).nbytes:
                first = ends[number] - view.nbytes
                parts.append(view.cast("B")[max(start - first, 0) : end - first])
        return parts

    def _take_outputs(self, cell: Cell | None, outputs: list[dict[str, Any]], are_shown: bool) -> None:
        for output in outputs:
            if cell is not None:
                cell._add(as_message(output))
            if are_shown and self._screen is not None:
                with self._lock:
                    if self._make_cell is None:
                        self._screen.show_late(as_message(output))
                    else:
                        self._news.put(("show", output, []))

    def run(
        self, start: dict[str, Any], buffers: Buffers, in_notebook: InNotebook | None
    ) -> tuple[dict[str, Any], list[memoryview], Cell | None]:
        """Returns the `done` event, its buffers and the job's last cell."""
        # As a message, an interrupt can't fall in the middle of showing an output.
        with on_interrupt(lambda *_: self._news.put(("interrupt", None, []))):
            try:
                self._bridge.send(self._number, {"start": start}, buffers)
                done = self._relay(in_notebook)
            except BaseException:
                self._bridge.send(self._number, {"cancel": {}})
                raise
            finally:
                self._stop_waiting()
        if self._was_interrupted and "Ok" in done[0]["outcome"]:
            done[0]["outcome"] = {"Err": {"error": {"kind": "interrupted", "message": self._too_late(done[2])}}}
        return done

    @staticmethod
    def _too_late(cell: Cell | None) -> str:
        if cell is None or cell.done:
            return "the interrupt came too late" + (": the cell had finished on every host" if cell else "")
        return f"the interrupt came too late: the cell runs on, and `%pxinterrupt --cell {cell.number}` stops it"

    def _relay(self, in_notebook: InNotebook | None) -> tuple[dict[str, Any], list[memoryview], Cell | None]:
        cell = None
        while True:
            kind, body, buffers = take(self._news)
            if kind == "done":
                return body, buffers, cell
            if kind == "failed":
                raise body
            if kind == "accepted":
                cell, wanted = body
                if in_notebook is not None and (wanted["out"] or wanted["local"] is not None):
                    with on_interrupt(signal.default_int_handler):
                        in_notebook(cell, wanted)
            elif kind == "show" and self._screen is not None:
                self._screen.show(as_message(body))
            elif kind == "page":
                from IPython.core.page import page

                page(body)
            elif kind == "ask":
                self._ask(body["prompt"], body["password"])
            elif kind == "interrupt":
                self._interrupt()

    def _interrupt(self) -> None:
        since, self._was_interrupted = self._unconfirmed_since, True
        if kernel_is_leaving() or (since is not None and time.monotonic() > since + CONFIRMED_WITHIN):
            raise interruption("stopped waiting; a cell that had started runs on, and `%pxattach` follows it")
        self._unconfirmed_since = since or time.monotonic()
        self._bridge.send(self._number, {"interrupt": {}})

    def _ask(self, prompt: str, is_password: bool) -> None:
        try:
            with on_interrupt(signal.default_int_handler):
                text = (getpass.getpass if is_password else input)(prompt)
        except (KeyboardInterrupt, EOFError, NotImplementedError):
            self._interrupt()
        else:
            self._bridge.send(self._number, {"typed": text})

    def _stop_waiting(self) -> None:
        with self._lock:
            self._make_cell, self._upload = None, []
            while not self._news.empty():
                kind, body, _ = self._news.get()
                self._was_interrupted |= kind == "interrupt"
                if kind == "show" and self._screen is not None:
                    self._screen.show(as_message(body))
        if self._screen is not None:
            self._screen.finish()
