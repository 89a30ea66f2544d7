"""Finding the value that a name such as `state.params['w']` means, without computing anything."""

from __future__ import annotations

import ast
import collections
from collections.abc import Mapping
from typing import Any

from ..shell import Shell
from . import arrays, global_tensors, tensors
from .calls import plain
from .parts import Part

# What `find` raises if this host has no such value.
ABSENT = (NameError, AttributeError, LookupError, TypeError)


def without_wrapper(value: Any) -> Any:
    """The array in one of Flax's variables, or else the value."""
    return value.__jax_array__() if hasattr(type(value), "__jax_array__") and not arrays.is_jax_array(value) else value


def _key(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Tuple):
        return tuple(map(_key, node.elts))
    if isinstance(node, ast.Slice):
        return slice(_key(node.lower), _key(node.upper), _key(node.step))
    try:
        return node and ast.literal_eval(node)
    except ValueError:
        raise SyntaxError from None


def look_up(namespace: Mapping[str, Any], node: ast.expr, *, takes_parts: bool = False) -> Any:
    """Raises `SyntaxError` for what would have to be computed. With `takes_parts`, indexes may give a `Part`."""
    if isinstance(node, ast.Name):
        if node.id not in namespace:
            raise NameError(f"name '{node.id}' is not defined")
        return namespace[node.id]
    if not isinstance(node, ast.Attribute | ast.Subscript):
        raise SyntaxError
    owner = look_up(namespace, node.value, takes_parts=takes_parts and isinstance(node, ast.Subscript))
    # Indexing or transposing an array that spans hosts can be a collective.
    if isinstance(node, ast.Attribute):
        if arrays.is_jax_array(owner) and node.attr not in ("shape", "dtype", "ndim", "size", "nbytes"):
            raise SyntaxError
        if tensors.is_dtensor(owner) and node.attr in ("T", "mT", "H", "mH", "real", "imag"):
            raise SyntaxError
        return getattr(owner, node.attr)
    key, inner = _key(node.slice), without_wrapper(owner)
    if isinstance(owner, Part):
        return owner.part(key)
    if isinstance(owner, collections.defaultdict) and key not in owner:  # Asking for it would add it.
        raise KeyError(key)
    if not (arrays.is_jax_array(inner) or global_tensors.is_elsewhere(inner)):
        return owner[key]
    if key is ...:
        return inner
    if not takes_parts:
        raise SyntaxError
    try:
        inner = global_tensors.readable(inner)
    except global_tensors.Unreadable as cause:
        raise plain(cause) from None
    return inner[key] if tensors.is_tensor(inner) else Part(inner, key)


def find(shell: Shell, name: str, action: str) -> Any:
    """`action` is "pull" or "check"."""
    try:
        return look_up(shell.user_ns, ast.parse(name, mode="eval").body, takes_parts=action == "pull")
    except SyntaxError:
        what = "an attribute, a key or a slice" if action == "pull" else "an attribute or a key"
        message = f"`{name}` is not a variable, nor {what} of one, and a {action} computes nothing"
        raise plain(ValueError(message), f"give it a name in a %%px cell, and {action} that") from None
