"""The host's side of `%%px --plot`: it records variables at each pass of a loop, and tells whoever asks."""

from __future__ import annotations

import ast
import builtins
import collections
import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ..output import origins
from ..shell import Shell
from ..transfer import names as paths
from ..transfer.calls import plain
from .loop_notes import LoopNotes, root_of
from .series import Series

MOST_NAMES, MOST_LOOPS, KEPT_CELLS = 12, 4, 8
PERIOD, SHORTEST_PAUSE = 0.25, 0.01
# The rate of a running loop is that of this many periods.
RATE_PERIODS = 20
# After its cell, for the values that devices still compute. The client waits less long.
LAST_PATIENCE, FINAL_PATIENCE = 60.0, 3.0


class _Loop:
    def __init__(self, place: str, names: dict[str, bool], on_first_pass: Callable[[], None]) -> None:
        self._on_first_pass = on_first_pass
        self.place, self.sets, self.series = place, names, [Series(name) for name in names]
        # The names whose values are still those of an earlier cell.
        self.left_over: set[str] = set()
        self.steps, self._first_time, self._last_time = 0, 0.0, 0.0
        self._recent: collections.deque[tuple[int, float]] = collections.deque(maxlen=RATE_PERIODS)

    def note_pass(self) -> None:
        self._last_time = time.monotonic()
        if not self.steps:
            self._first_time = self._last_time
            self._on_first_pass()
        self.steps += 1

    def noter(self, series: Series) -> Callable[[Any], None]:
        """It takes the value of the name's first word, and never raises."""
        root, path = root_of(series.name), ast.parse(series.name, mode="eval").body
        is_plain = root == series.name

        def note(value: Any) -> None:
            if series.name in self.left_over:
                return
            try:
                series.note(self.steps - 1, value if is_plain else paths.look_up({root: value}, path))
            except (AttributeError, LookupError):  # It may come at a later step.
                pass
            except SyntaxError:
                series.problem = f"`{series.name}` would have to be computed: give it a name in the loop"
            except Exception as cause:
                series.problem = f"`{series.name}` can't be drawn: {type(cause).__name__}: {cause}"[:200]

        return note

    def note_time(self) -> None:
        if self.steps and (not self._recent or time.monotonic() - self._recent[-1][1] >= PERIOD):
            self._recent.append((self.steps, time.monotonic()))

    def drawn(self, set_elsewhere: set[str]) -> list[Series]:
        """A global that never changes is left out where the variable that was meant is another loop's own."""
        seen = (each for each in self.series if each.is_seen)
        return [each for each in seen if self.sets[each.name] or each.name not in set_elsewhere or each.has_changed()]

    def _rate(self, has_ended: bool) -> float | None:
        steps, seconds, recent = self.steps - 1, self._last_time - self._first_time, list(self._recent)
        if not has_ended and recent and self.steps - recent[0][0] >= RATE_PERIODS:
            return (self.steps - recent[0][0]) / (time.monotonic() - recent[0][1])
        if steps <= 0 or seconds <= 0:
            return None
        if not has_ended:  # Slow steps, or a stall.
            seconds = max(seconds, time.monotonic() - self._first_time - seconds / steps)
        # A loop that doesn't wait for its devices passes at the speed of launching, and they finish later.
        behind = (each for each in self.series if each.unfinished_at > self._last_time)
        of_devices = [each.steps_reached / (each.unfinished_at - self._first_time) for each in behind]
        return min([steps / seconds, *of_devices])

    def as_json(self, has_ended: bool, set_elsewhere: set[str]) -> dict[str, Any]:
        rate, series = self._rate(has_ended), [each.as_json() for each in self.drawn(set_elsewhere)]
        return {"place": self.place, "steps": self.steps, "steps_per_second": rate, "series": series}


class _Plot:
    def __init__(self, names: list[str]) -> None:
        self.notes: list[Callable[..., None]] = []
        self.has_ended, self.is_read = threading.Event(), threading.Event()
        self._names, self._news = names, threading.Event()
        self._failures: list[str] = []
        self._loops: list[_Loop] = []

    def register(self, place: str, names: dict[str, bool], left_over: list[str]) -> list[int]:
        loop, first = _Loop(place, names, self._news.set), len(self.notes)
        self._loops.append(loop)
        self.notes += [loop.note_pass, *map(loop.noter, loop.series)]
        loop.left_over.update(left_over)
        self.notes += [functools.partial(loop.left_over.discard, name) for name in left_over]
        return list(range(first, len(self.notes)))

    def attempt(self, step: Callable[[], None]) -> None:
        """A failure of the chart never fails the cell."""
        try:
            step()
        except Exception as cause:
            self._failures.append(f"`--plot` failed on one of your functions: {type(cause).__name__}: {cause}"[:200])

    def _all_series(self) -> list[Series]:
        return [series for loop in list(self._loops) for series in loop.series]

    def _read_ready(self) -> bool:
        return all([series.read_ready() for series in self._all_series()])  # noqa: C419 - each must be read

    def end(self) -> None:
        self.has_ended.set()
        self._news.set()

    def keep_reading(self) -> None:
        """It looks more often when a loop has just begun, to see the pace of a short one's devices."""
        pause = PERIOD
        while not self.has_ended.is_set():
            if self._news.wait(pause):
                self._news.clear()
                pause = SHORTEST_PAUSE
                continue
            pause = min(pause * 1.2, PERIOD)
            with _unguarded_transfers():
                self._read_ready()
            for loop in list(self._loops):
                loop.note_time()
        deadline = time.monotonic() + LAST_PATIENCE
        with _unguarded_transfers():
            while not self._read_ready() and time.monotonic() < deadline:
                time.sleep(SHORTEST_PAUSE)
        for series in self._all_series():
            series.give_up()
        self.is_read.set()

    def as_json(self) -> dict[str, Any]:
        has_ended, every = self.has_ended.is_set(), self._all_series()
        are_set = {each.name for loop in self._loops for each in loop.series if each.is_seen and loop.sets[each.name]}
        loops = [loop for loop in self._loops if loop.drawn(are_set)]
        problems = list(dict.fromkeys([*self._failures, *(series.problem for series in every if series.problem)]))
        known = {series.name for series in every if series.is_seen or series.problem}
        if has_ended or loops:
            absent = f"no loop in the cell or in your functions has {'' if has_ended else 'yet '}set"
            problems += (f"Not drawn: {absent} `{name}`" for name in self._names if name not in known)
        if len(loops) > MOST_LOOPS:
            problems.append(f"Of {len(loops)} loops, the {MOST_LOOPS} longest are drawn")
            longest = sorted(loops, key=lambda loop: -loop.steps)[:MOST_LOOPS]
            loops = [loop for loop in loops if loop in longest]
        if has_ended and not self.is_read.is_set():
            problems.append("The devices are still computing the last steps. `%pxresult` draws the chart again")
        return {"loops": [loop.as_json(has_ended, are_set) for loop in loops], "problems": problems}


_plots: dict[int, _Plot] = {}


def _unguarded_transfers() -> contextlib.AbstractContextManager[object]:
    allow = getattr(sys.modules.get("jax"), "transfer_guard", None)
    return allow("allow") if allow else contextlib.nullcontext()


def _checked(name: str) -> str:
    with contextlib.suppress(SyntaxError, ValueError):
        node = whole = ast.parse(name, mode="eval").body
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        if isinstance(node, ast.Name):
            return ast.unparse(whole)
    error = ValueError(f"the cell did not run: `--plot` takes variables, their attributes and keys, and not `{name}`")
    raise plain(error, "give it a name in the loop")


@contextlib.contextmanager
def recording(shell: Shell, cell: int, names: list[str]) -> Iterator[None]:
    names = list(dict.fromkeys(map(_checked, names)))
    if len(names) > MOST_NAMES:
        raise plain(ValueError(f"the cell did not run: `--plot` takes up to {MOST_NAMES} names"))
    plot, built_in = _Plot(names), f"__plot_of_cell_{cell}__"
    notes = LoopNotes(names, built_in, plot.register, lambda: origins.job().number == cell)
    plot.notes.append(lambda: plot.attempt(notes.swap_functions))
    for old in [old for old, kept in _plots.items() if kept.has_ended.is_set()][:-KEPT_CELLS]:
        del _plots[old]
    _plots[cell] = plot
    try:
        setattr(builtins, built_in, plot.notes)
        shell.ast_transformers.append(notes)
        threading.Thread(target=plot.keep_reading, name="tpukernel-plot", daemon=True).start()
        yield
    finally:
        plot.end()
        vars(builtins).pop(built_in, None)
        shell.ast_transformers = [each for each in shell.ast_transformers if each is not notes]
        plot.attempt(notes.remove)


def read(cell: int, is_final: bool) -> dict[str, Any] | None:
    plot = _plots.get(cell)
    if plot and is_final and plot.has_ended.is_set():
        plot.is_read.wait(FINAL_PATIENCE)
    return plot.as_json() if plot else None
