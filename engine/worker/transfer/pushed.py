"""What pushes have set on this host and nothing has set or changed since, which a later push may replace."""

from __future__ import annotations

import weakref
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ..shell import Shell
from .arrays import is_jax_array
from .assignments import Assignment, last_assignments
from .classes import Arrival, is_copy
from .fingerprint import class_variables
from .global_tensors import is_elsewhere
from .pickling import Packer, is_code


class _ContentPacker(Packer):
    """Its pickle changes when the value does, and is never loaded."""

    def reducer_override(self, value: Any) -> Any:
        if is_elsewhere(value):  # It may have changed in place, and reading it could run a graph.
            raise ValueError
        if value is not int and (isinstance(value, type | FunctionType | ModuleType) or is_jax_array(value)):
            return int, (id(value),)
        return super().reducer_override(value)


class _State(NamedTuple):
    """Tells later whether something is the same object with the same content, and does not keep it alive."""

    identity: int
    content: str | None

    @classmethod
    def of(cls, value: object) -> _State:
        if is_code(value):
            return cls(id(value), "")
        packer = _ContentPacker()
        try:
            packer.dump(value)
        except Exception:  # An object's own way to pickle can raise anything. It then counts as changed.
            return cls(id(value), None)
        return cls(id(value), packer.digest())

    def still_holds_for(self, value: object) -> bool:
        return id(value) == self.identity and self.content is not None and _State.of(value) == self


class _Variable(NamedTuple):
    state: _State
    assignment: Assignment | None
    # Of the notebook's pickle, so that the same value needn't travel again.
    digest: str | None


_variables: dict[str, _Variable] = {}
_class_attributes: weakref.WeakKeyDictionary[type, dict[str, _State]] = weakref.WeakKeyDictionary()


def remember(shell: Shell, name: str, digest: str | None) -> None:
    _variables[name] = _Variable(_State.of(shell.user_ns[name]), last_assignments(shell).get(name), digest)


def forget(name: str) -> None:
    _variables.pop(name, None)


def is_replaceable(shell: Shell, name: str) -> bool:
    if name not in shell.user_ns:
        forget(name)
        return True
    pushed = _variables.get(name)
    is_assigned = pushed is None or last_assignments(shell).get(name) is not pushed.assignment
    if is_assigned or not _variables[name].state.still_holds_for(shell.user_ns[name]):
        forget(name)
    return name in _variables


def digest_of(name: str) -> str | None:
    return _variables[name].digest if name in _variables else None


def _replaceable_attributes(kind: type) -> dict[str, Any]:
    methods = {name: attribute for name, attribute in vars(kind).items() if isinstance(attribute, FunctionType)}
    return methods | class_variables(kind)


def update_class(arrival: Arrival, is_named: bool) -> list[str]:
    """Gives a class the notebook's attributes. Unless the push names it, the host's own stay, and are returned."""
    kind = arrival.kind
    if not is_copy(kind):
        if not is_named:
            return arrival.differing_variables()
        for name, value in arrival.variables.items():
            setattr(kind, name, value)
        return []
    own = {}
    if not arrival.is_new:
        states = _class_attributes.get(kind, {})
        for name, value in () if is_named else _replaceable_attributes(kind).items():
            if name not in states or not states[name].still_holds_for(value):
                own[name] = value
        arrival.update()
        for name, value in own.items():
            setattr(kind, name, value)
    pushed = {name: value for name, value in _replaceable_attributes(kind).items() if name not in own}
    _class_attributes[kind] = {name: _State.of(value) for name, value in pushed.items()}
    return arrival.differing_variables()
