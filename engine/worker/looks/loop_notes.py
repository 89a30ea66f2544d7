"""Adds calls to the loops that set some variables, so that no pass goes unseen and nothing else is slowed down.

    for batch in data:                  for batch in data:
        loss = step(batch)                  loss = step(batch)
        log(batch)                          try:
                                                log(batch)
                                            finally:
                                                NOTES[0]()
                                                NOTES[1](loss)

Each call ignores a `NameError`, so such code also runs where the notes are not, as after being saved and restored.
"""

from __future__ import annotations
import __future__

import ast
import copy
import gc
import linecache
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from ..fresh_imports import STANDARD_LIBRARY, lies_among_packages

LOOPS = (ast.For, ast.AsyncFor, ast.While)
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
Loop = ast.For | ast.AsyncFor | ast.While
# Is given a loop's place and the names to note in it. Gives the numbers of its notes: for a pass, then for each name.
Register = Callable[[str, list[str]], list[int]]


def root_of(name: str) -> str:
    return name.partition(".")[0].partition("[")[0].strip()


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """It and all within it that belong to the same scope."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, SCOPES + COMPREHENSIONS):
            yield from _own_nodes(child)


def _sets(node: ast.AST, name: str) -> bool:
    """Whether it assigns to `name`, or to what that is a part of."""
    if isinstance(node, SCOPES):
        return False
    stored = (each for each in _own_nodes(node) if isinstance(getattr(each, "ctx", None), ast.Store))
    return any(f"{name}.".startswith((f"{target}.", f"{target}[")) for target in map(ast.unparse, stored))


def _innermost(scope: ast.AST, is_wanted: Callable[[Loop], bool]) -> list[Loop]:
    def within(node: ast.AST) -> list[Loop]:
        return [each for each in _own_nodes(node) if isinstance(each, LOOPS) and each is not node and is_wanted(each)]

    return [loop for loop in within(scope) if not within(loop)]


def _loops_that_set(scope: ast.AST, name: str) -> list[Loop]:
    return _innermost(
        scope, lambda loop: any(_sets(each, name) for each in (getattr(loop, "target", loop), *loop.body))
    )


def _code_within(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _code_within(constant)


def _functions() -> list[FunctionType]:
    return [each for each in gc.get_objects() if type(each) is FunctionType]


def _is_users(file: str) -> bool:
    is_a_cell = file.startswith(("<ipython-input", "<timed"))
    return is_a_cell or not (file.startswith(("<", STANDARD_LIBRARY)) or lies_among_packages(file))


def _compiled(tree: ast.Module, like: CodeType) -> list[CodeType]:
    """The code of its functions. IPython compiles a cell's statements one by one, which can give other bytecode."""
    flags = like.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    is_a_cell = like.co_filename.startswith("<ipython-input")
    units = [ast.Module([each], []) for each in tree.body] if is_a_cell else [tree]
    return [code for unit in units for code in _code_within(compile(unit, like.co_filename, "exec", flags, True))]


class LoopNotes(ast.NodeTransformer):
    """As one of IPython's AST transformers, it is given the cell's code. `notes` is the name of a built-in."""

    def __init__(self, names: list[str], notes: str, register: Register, is_ours: Callable[[], bool]) -> None:
        self._names, self._notes, self._register, self._is_ours = names, notes, register, is_ours
        self._has_searched = False
        # The trees in which functions were changed, as they were before.
        self._originals: list[ast.Module] = []
        self._swapped: dict[CodeType, CodeType] = {}

    def _add(self, loop: Loop, names: list[str], place: str) -> None:
        numbers = self._register(f"the loop at {place.format(line=loop.lineno)}", names)
        calls = zip(numbers, ["", *map(root_of, names)], strict=True)
        code = "".join(f"try: {self._notes}[{number}]({root})\nexcept NameError: pass\n" for number, root in calls)
        notes = ast.parse(code).body
        # A pass counts once it has set one of them, however it then ends.
        setting = (at for at, each in enumerate(loop.body) if any(_sets(each, name) for name in names))
        at = next(setting, len(loop.body) - 1)
        has_exit = any(isinstance(each, ast.Break | ast.Continue | ast.Return) for each in _own_nodes(loop.body[at]))
        start = at if has_exit else at + 1
        rest, last = loop.body[start:], loop.body[-1]
        for node in (node for note in notes for node in ast.walk(note) if hasattr(node, "lineno")):
            vars(node).update(lineno=last.lineno, end_lineno=last.lineno, col_offset=0, end_col_offset=0)
        loop.body[start:] = [ast.copy_location(ast.Try(rest, [], [], notes), rest[0])] if rest else notes

    def _add_to_scope(self, scope: ast.AST, place: str) -> bool:
        """A name that no loop here sets is noted in those that set the others."""
        by_name = {name: _loops_that_set(scope, name) for name in self._names}
        loops = dict.fromkeys(loop for loops in by_name.values() for loop in loops)
        for loop in loops:
            self._add(loop, [name for name, own in by_name.items() if loop in own or not own], place)
        return bool(loops)

    def _add_to_functions(self, tree: ast.Module) -> bool:
        functions = [each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)]
        return sum(self._add_to_scope(each, f"line {{line}} in {each.name}") for each in functions) > 0

    def _swap_in_file(self, file: str, functions: list[FunctionType]) -> None:
        """Only code that its source still compiles to is replaced."""
        try:
            tree = ast.parse("".join(linecache.getlines(file, functions[0].__globals__)))
            plain = _compiled(tree, functions[0].__code__)
        except (SyntaxError, ValueError):
            return
        if self._add_to_functions(tree):
            twins = dict(zip(plain, _compiled(tree, functions[0].__code__), strict=True))
            for function in functions:
                twin = twins.get(function.__code__)
                if twin and twin != function.__code__ and twin.co_freevars == function.__code__.co_freevars:
                    self._swapped.update((new, old) for old, new in twins.items())
                    function.__code__ = twin

    def _swap_earlier_functions(self) -> None:
        roots, by_file = set(map(root_of, self._names)), dict[str, list[FunctionType]]()
        verdicts: dict[str, bool] = {}
        for function in _functions():
            file = (code := function.__code__).co_filename
            if verdicts[file] if file in verdicts else verdicts.setdefault(file, _is_users(file)):
                codes = (code, *_code_within(code))
                if any(roots.intersection(each.co_varnames + each.co_names + each.co_cellvars) for each in codes):
                    by_file.setdefault(file, []).append(function)
        for file, functions in by_file.items():
            self._swap_in_file(file, functions)

    def visit(self, tree: Any) -> Any:
        if not self._is_ours() or not isinstance(tree, ast.Module) or self._add_to_scope(tree, "line {line}"):
            return tree
        original = copy.deepcopy(tree)
        if self._add_to_functions(tree):
            self._originals.append(original)
        if not self._has_searched:
            self._has_searched = True
            self._swap_earlier_functions()
        # The cell's loops may call something that sets them.
        for loop in _innermost(tree, lambda loop: True):
            self._add(loop, self._names, "line {line}")
        return tree

    def _without_notes(self, code: CodeType) -> CodeType:
        if code in self._swapped:
            return self._swapped[code]
        place = code.co_name, code.co_firstlineno, code.co_freevars
        plain = (each for tree in self._originals for each in _compiled(tree, code))
        return next((each for each in plain if (each.co_name, each.co_firstlineno, each.co_freevars) == place), code)

    def remove(self) -> None:
        """Gives every function its own code again, those that the cell has defined too."""
        for function in _functions() if self._swapped or self._originals else ():
            code = function.__code__
            if any(self._notes in each.co_names for each in (code, *_code_within(code))):
                function.__code__ = self._without_notes(code)
