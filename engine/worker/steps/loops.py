"""Finds the loop around a launch, from bytecode, since a cell's or a library's source may not be there."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections import defaultdict
from types import CodeType, FrameType
from typing import NamedTuple

from ..fresh_imports import STANDARD_LIBRARY
from .places import is_users, outwards

JUMPS = {*dis.hasjrel, *dis.hasjabs}
NEVER_FALL_THROUGH = (
    "JUMP_ABSOLUTE",
    "JUMP_BACKWARD",
    "JUMP_FORWARD",
    "RETURN_VALUE",
    "RETURN_CONST",
    "RAISE_",
    "RERAISE",
)
COMPREHENSIONS = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}
COMPREHENSION_STEPS = {"LIST_APPEND", "SET_ADD", "MAP_ADD"}
# The frameworks' own loops are over equations and leaves, never over steps.
FRAMEWORKS = ("jax.", "jaxlib.", "torch.", "tpukernel_worker.", "IPython.")
# It calls each `forward`.
TORCH_MODULES = "torch.nn.modules.module"


class Loop(NamedTuple):
    ends: frozenset[int]  # Where a line event tells that a pass has ended: at the head, or at a plain jump back to it.
    line: int
    body: frozenset[int]  # The offsets of all its code units.
    yields: bool
    stores: tuple[str, ...]  # The names that it sets, its own variables first.


def _jumps(code: CodeType, instructions: list[dis.Instruction]) -> tuple[dict[int, list[int]], list[tuple[int, int]]]:
    """Where each instruction can be reached from, and the jumps that go backwards."""
    sources: dict[int, list[int]] = defaultdict(list)
    backwards = []
    for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
        if following is not None and not instruction.opname.startswith(NEVER_FALL_THROUGH):
            sources[following.offset].append(instruction.offset)
        if instruction.opcode in JUMPS:
            sources[instruction.argval].append(instruction.offset)
            if instruction.argval <= instruction.offset:
                backwards.append((instruction.offset, instruction.argval))
    offsets = {instruction.offset for instruction in instructions}
    for entry in getattr(dis.Bytecode(code), "exception_entries", ()):
        sources[entry.target] += (offset for offset in range(entry.start, entry.end, 2) if offset in offsets)
    return sources, backwards


def _leading_to(end: int, head: int, sources: dict[int, list[int]]) -> set[int]:
    reached, waiting = {head}, [end]
    while waiting:
        offset = waiting.pop()
        if offset not in reached:
            reached.add(offset)
            waiting += sources[offset]
    return reached


@functools.lru_cache(maxsize=256)
def loops_of(code: CodeType) -> list[Loop]:
    """Its `for` and `while` statements, the innermost first."""
    if code.co_name in COMPREHENSIONS:
        return []
    instructions = list(dis.get_instructions(code))
    index = {instruction.offset: at for at, instruction in enumerate(instructions)}
    ends = [*(instruction.offset for instruction in instructions[1:]), len(code.co_code)]
    sources, backwards = _jumps(code, instructions)
    bodies: dict[int, set[int]] = defaultdict(set)
    comprehensions = set()
    for end, head in backwards:
        body = _leading_to(end, head, sources)
        # An exception handler jumps back too, but can be reached without passing where it jumps to.
        if (head == 0 or 0 not in body) and instructions[index[head]].opname != "SEND":
            bodies[head] |= body
            before = [each.opname for each in instructions[max(index[end] - 2, 0) : index[end]]]
            if COMPREHENSION_STEPS.intersection(before):
                comprehensions.add(head)
    # A loop around a comprehension's `for` is the same comprehension's, unless it holds that one's set-up too.
    for head, body in bodies.items():
        if comprehensions & body and all(instructions[index[each]].opname != "LOAD_FAST_AND_CLEAR" for each in body):
            comprehensions.add(head)

    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2) if line}
    loops = []
    for head, body in bodies.items():
        if head in comprehensions:
            continue
        members = [instructions[index[offset]] for offset in sorted(body)]
        names = (
            each.argval
            for each in members
            if each.opname.startswith(("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF"))
        )
        stores = dict.fromkeys(name for each in names for name in (each if isinstance(each, tuple) else [each]))
        units = frozenset(unit for offset in body for unit in range(offset, ends[index[offset]], 2))
        line = min((lines[offset] for offset in body if offset in lines), default=code.co_firstlineno)
        yields = not code.co_flags & inspect.CO_COROUTINE and any(each.opname == "YIELD_VALUE" for each in members)
        jumps = (each.offset for each in members if (each.opname, each.argval) == ("JUMP_BACKWARD", head))
        loops.append(Loop(frozenset((head, *jumps)), line, units, yields, tuple(stores)))
    return sorted(loops, key=lambda loop: len(loop.body))


def loops_around(frame: FrameType) -> list[Loop]:
    return [loop for loop in loops_of(frame.f_code) if frame.f_lasti in loop.body]


def _is_librarys(frame: FrameType) -> bool:
    name, file = f"{frame.f_globals.get('__name__')}.", frame.f_code.co_filename
    is_pythons = file.startswith(("<", STANDARD_LIBRARY)) and "-packages" not in file
    return not (name.startswith(FRAMEWORKS) or is_pythons)


def enclosing(launching: FrameType) -> list[tuple[FrameType, Loop]]:
    """The loops around a launch in the user's code, or failing that in a library's, the innermost first.

    A loop that yields comes last: its pass ends only in the middle of its consumer's. One in a model's `forward` is
    over layers, so it counts only if there is none around the model.
    """
    frames = list(outwards(launching))
    while frames and not is_users(frames[-1]):  # What runs the cell.
        frames.pop()
    outside = list(itertools.takewhile(lambda frame: frame.f_globals.get("__name__") != TORCH_MODULES, frames[::-1]))
    for among, belongs in itertools.product((outside[::-1], frames), (is_users, _is_librarys)):
        found = [(frame, loop) for frame in among if belongs(frame) for loop in loops_around(frame)]
        if found:
            return sorted(found, key=lambda each: each[1].yields)
    return []
