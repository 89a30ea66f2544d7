"""JAX's pytrees, taken apart so that a notebook without JAX can hold them."""

from __future__ import annotations

import collections
import dataclasses
import enum
import sys
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from . import arrays, global_tensors, pickling, tensors

SIMPLE = (bool, int, float, complex, str, bytes, type(None))
# What these refer to is no part of a value.
OPAQUE = (type, ModuleType, FunctionType)


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    """The keys and children of a node whose class was registered with JAX."""
    if not hasattr(sys.modules.get("jax"), "tree_util"):
        return None
    if isinstance(value, type) or type(value) in (collections.OrderedDict, collections.defaultdict):
        return None
    flat, _ = sys.modules["jax"].tree_util.tree_flatten_with_path(value, is_leaf=lambda other: other is not value)
    return None if flat and not flat[0][0] else [(path[0], child) for path, child in flat]


def _static_data(node: Any) -> Any:
    return sys.modules["jax"].tree_util.tree_structure(node, is_leaf=lambda other: other is not node).node_data()[1]


class Node(NamedTuple):
    # Each with the step that leads to it, such as `.params`.
    children: list[tuple[str, Any]]
    static: Any


def take_apart(value: Any) -> Node | None:
    """One level of a value whose class was registered with JAX."""
    children = _children(value)
    return None if children is None else Node([(str(key), child) for key, child in children], _static_data(value))


def attributes(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        return {name: getattr(value, name) for name in pickling.field_names(value)}
    return dict(getattr(value, "__dict__", {}))


def _record(value: Any, fields: dict[str, Any]) -> Any:
    return pickling.record, (type(value).__module__, type(value).__qualname__, tuple(fields), tuple(fields.values()))


def _is_jax_scalar_type(value: Any) -> bool:
    return type(value) is type(sys.modules["jax.numpy"].float32)


class _NotData(Exception):
    pass


class _Reduced:
    def __init__(self, reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Any:
        return self._reduced


def _as_data(value: Any) -> Any:
    """A static field in a form that brings no code with it, since a function or a model would import JAX."""
    kind, numpy = type(value), sys.modules["numpy"]
    if kind in SIMPLE or isinstance(value, numpy.dtype | numpy.generic) or arrays.is_numpy_array(value):
        return value
    if _is_jax_scalar_type(value) or (kind is type and value.__module__ in ("builtins", "numpy", "ml_dtypes")):
        return value
    if kind in (tuple, list):
        return kind(map(_as_data, value))
    if kind in (set, frozenset) and all(type(part) in SIMPLE for part in value):
        return value
    if kind is dict and all(type(key) in SIMPLE for key in value):
        return {key: _as_data(part) for key, part in value.items()}
    if isinstance(value, enum.Enum) and kind.__module__ == "__main__" and type(value.value) in SIMPLE:
        methods = [getattr(part, "fget", getattr(part, "__func__", part)) for part in vars(kind).values()]
        if not any(isinstance(method, FunctionType) and method.__module__ == "__main__" for method in methods):
            return value
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        return _Reduced(_record(value, dict(zip(value._fields, map(_as_data, value), strict=True))))
    elif dataclasses.is_dataclass(value) and not callable(value):
        return _Reduced(_record(value, {name: _as_data(part) for name, part in attributes(value).items()}))
    raise _NotData


def _fields(node: Any, children: set[int], left_out: set[str]) -> dict[str, Any]:
    fields = {}
    for name, part in attributes(node).items():
        try:
            fields[name] = part if id(part) in children else _as_data(part)
        except (_NotData, RecursionError):
            left_out.add(f"`{type(node).__name__}.{name}`")
    return fields


def _has_static_data(node: Any, keys: list[Any]) -> bool:
    """Whether JAX keeps more of a node than its children and their keys."""
    known, static = set(keys), sys.modules["jax"].tree_util.tree_leaves(_static_data(node))
    return any(type(part) not in SIMPLE or part not in known for part in static)


def reduce_without_jax(value: Any, left_out: set[str]) -> Any:
    """How to pickle a value whose own pickle would import JAX, or nothing. What that drops is added to `left_out`."""
    jax = sys.modules.get("jax")
    if not hasattr(jax, "tree_util") or str(type(value).__module__).partition(".")[0] in sys.stdlib_module_names:
        return None
    if _is_jax_scalar_type(value):
        return getattr, (value.dtype, "type")
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _record(value, dict(zip(value._fields, value, strict=True)))
    children = _children(value)
    if children is None:
        return None
    kinds = {type(key).__name__ for key, _ in children}
    is_mapping = kinds == {"DictKey"} and not dataclasses.is_dataclass(value)
    ids, own = {id(child) for _, child in children}, attributes(value)
    if not is_mapping and own and ids <= {id(part) for part in own.values()}:
        return _record(value, _fields(value, ids, left_out))
    keys = [key.key if is_mapping else getattr(key, "name", None) for key, _ in children]
    if _has_static_data(value, keys):
        left_out.add(f"those of `{type(value).__name__}`")
    if is_mapping:
        return dict, ([(key.key, child) for key, child in children],)
    if kinds <= {"GetAttrKey"}:
        return _record(value, {key.name: child for key, child in children})
    return tuple, ([child for _, child in children],)


def parts_of(value: Any) -> list[tuple[str, Any]]:
    if (parts := tensors.parts_of(value)) is not None:
        return parts
    if isinstance(value, dict):
        return sorted(((f"[{key!r}]", part) for key, part in value.items()), key=lambda pair: pair[0])
    if isinstance(value, list | tuple):
        return [(f"[{index}]", part) for index, part in enumerate(value)]
    if isinstance(value, OPAQUE):
        return []
    if (children := _children(value)) is not None:
        return [(str(key), child) for key, child in children]
    return [(f".{name}", part) for name, part in sorted(attributes(value).items())]


def paths_of_arrays(root: Any) -> dict[int, str]:
    """Where each global array or tensor first stands, by its id."""
    paths: dict[int, str] = {}
    seen: dict[int, Any] = {}
    waiting = collections.deque([("", root)])
    while waiting:
        path, value = waiting.popleft()
        if type(value) in SIMPLE or id(value) in seen:
            continue
        seen[id(value)] = value
        if arrays.is_jax_array(value) or global_tensors.is_elsewhere(value):
            paths[id(value)] = path
        else:
            waiting.extend((path + step, part) for step, part in parts_of(value))
    return paths
