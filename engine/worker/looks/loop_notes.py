"""Adds calls to the loops that set some variables, so that no pass goes unseen and nothing else is slowed down.

    for batch in data:                  for batch in data:
        loss = step(batch)                  loss = step(batch)
        log(batch)                          try:
                                                log(batch)
                                            finally:
                                                NOTES[1]()
                                                NOTES[2](loss)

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
EXITS = (ast.Break, ast.Continue, ast.Return, ast.Raise)
IMPORTS = (ast.Import, ast.ImportFrom)
Loop = ast.For | ast.AsyncFor | ast.While
# Is given a loop's place, the names to note in it, each with whether the loop sets it, and those that count only once
# it has. Gives the numbers of its notes: for a pass, for each name, then for each of the latter's assignments.
Register = Callable[[str, dict[str, bool], list[str]], list[int]]


def root_of(name: str) -> str:
    return name.partition(".")[0].partition("[")[0].strip()


def _own_nodes(node: ast.AST, without: tuple[type, ...] = ()) -> Iterator[ast.AST]:
    """It and all within it that belong to the same scope."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, SCOPES + COMPREHENSIONS + without):
            yield from _own_nodes(child, without)


def _sets(node: ast.AST, name: str) -> bool:
    """Whether it assigns to `name`, or to what that is a part of, outside the loops within it."""
    stored = (each for each in _own_nodes(node, LOOPS) if isinstance(getattr(each, "ctx", None), ast.Store))
    return any(f"{name}.".startswith((f"{target}.", f"{target}[")) for target in map(ast.unparse, stored))


def _loops_in(node: ast.AST) -> list[Loop]:
    return [each for each in _own_nodes(node) if isinstance(each, LOOPS) and each is not node]


def _is_left_over(cell: ast.AST, loop: Loop, name: str) -> bool:
    """Whether its value is an earlier cell's until one of the loop's plain assignments has run."""
    assignments = [each for each in _own_nodes(loop) if isinstance(each, ast.Assign) and _sets(each, name)]
    theirs = {node for each in assignments for node in ast.walk(each)}
    others = (each for each in _own_nodes(cell) if isinstance(each, ast.expr) and each not in theirs)
    end = loop.end_lineno or loop.lineno
    return bool(assignments) and not any(each.lineno <= end and _sets(each, name) for each in others)


def _after_assignments(loop: Loop, name: str, code: str) -> None:
    for node in list(_own_nodes(loop)):
        for block in (each for _, each in ast.iter_fields(node) if isinstance(each, list)):
            for at, each in reversed(list(enumerate(block))):
                if isinstance(each, ast.Assign) and _sets(each, name):
                    block[at + 1 : at + 1] = _placed_at(each, code)


def _declared_after(scope: ast.AST, loop: Loop) -> set[str]:
    """To name one of these in the loop would be a `SyntaxError`."""
    declarations = (each for each in _own_nodes(scope) if isinstance(each, ast.Global | ast.Nonlocal))
    return {name for each in declarations if each.lineno > (loop.end_lineno or loop.lineno) for name in each.names}


def _placed_at(statement: ast.stmt, code: str) -> list[ast.stmt]:
    tree = ast.parse(code)
    for node in (node for node in ast.walk(tree) if hasattr(node, "lineno")):
        vars(node).update(lineno=statement.lineno, end_lineno=statement.lineno, col_offset=0, end_col_offset=0)
    return tree.body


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
        # The names that no loop of the cell's own sets.
        self._sought: list[str] = []
        # The trees in which functions were changed, as they were before.
        self._originals: list[ast.Module] = []
        self._swapped: dict[CodeType, CodeType] = {}

    def _add(self, loop: Loop, names: dict[str, bool], place: str, left_over: list[str]) -> None:
        numbers = self._register(f"the loop at {place.format(line=loop.lineno)}", names, left_over)
        arguments = zip(numbers, ["", *map(root_of, names), *[""] * len(left_over)], strict=True)
        calls = [f"try: {self._notes}[{number}]({root})\nexcept NameError: pass\n" for number, root in arguments]
        notes = _placed_at(loop.body[-1], "".join(calls[: len(names) + 1]))
        for name, call in zip(left_over, calls[len(names) + 1 :], strict=True):
            _after_assignments(loop, name, call)
        # A pass counts once it has set one of them, however it then ends.
        statements = ((at, each) for at, each in enumerate(loop.body) if not isinstance(each, SCOPES))
        setting = (at for at, each in statements if any(_sets(each, name) for name in names))
        at = next(setting, None)
        if at is None:
            start = 0  # It is the loop's own variable, or a call sets it.
        else:
            has_exit = any(isinstance(each, EXITS) for each in _own_nodes(loop.body[at]))
            start = at if has_exit else at + 1
        rest = loop.body[start:]
        loop.body[start:] = [ast.copy_location(ast.Try(rest, [], [], notes), rest[0])] if rest else notes

    def _add_to_scope(self, scope: ast.AST, place: str, sought: list[str]) -> bool:
        """Changes the loops that set one of `sought`. A name that no loop here sets is noted in each of those."""
        setting = {name: [loop for loop in _loops_in(scope) if _sets(loop, name)] for name in self._names}
        loops = dict.fromkeys(loop for name in sought for loop in setting[name])
        for loop in loops:
            names = {name: bool(own) for name, own in setting.items() if loop in own or not own}
            if isinstance(scope, ast.Module):
                self._add(loop, names, place, [name for name in names if _is_left_over(scope, loop, name)])
            else:
                barred = _declared_after(scope, loop)
                self._add(loop, {name: own for name, own in names.items() if root_of(name) not in barred}, place, [])
        return bool(loops)

    def _add_to_functions(self, tree: ast.Module) -> bool:
        functions = [each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)]
        return sum(self._add_to_scope(each, f"line {{line}} in {each.name}", self._sought) for each in functions) > 0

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

    def swap_functions(self) -> None:
        """Changes the functions that exist already. It is note 0, which the cell calls after its imports."""
        roots, by_file = set(map(root_of, self._sought)), dict[str, list[FunctionType]]()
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
        if not self._is_ours() or not isinstance(tree, ast.Module):
            return tree
        loops = _loops_in(tree)
        self._sought = [name for name in self._names if not any(_sets(loop, name) for loop in loops)]
        if not self._add_to_scope(tree, "line {line}", self._names):
            # They may call something that sets them.
            for loop in (loop for loop in loops if not _loops_in(loop)):
                self._add(loop, dict.fromkeys(self._names, False), "line {line}", [])
        if self._sought:
            original = copy.deepcopy(tree)
            if self._add_to_functions(tree):
                self._originals.append(original)
            self.swap_functions()
            for at in range(len(tree.body) - 1, 0, -1):
                if isinstance(tree.body[at - 1], IMPORTS) and not isinstance(tree.body[at], IMPORTS):
                    tree.body[at:at] = _placed_at(tree.body[at - 1], f"{self._notes}[0]()")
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
