"""Pushing arrays as global ones. Hosts say which shards their devices hold, and each gets only those."""

from __future__ import annotations

import contextlib
import pickle
import secrets
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ..errors import Error
from . import arrays, pickling, tensors
from .calls import Answer, Call, ranks_in_words
from .pull import BATCH
from .push import check_names, push

# An array's number, the shard's number among its host's, and its start and stop in each dimension.
Shard = tuple[int, int, tuple[tuple[int, int], ...]]


class _Leaf(NamedTuple):
    name: str
    path: str
    value: Any
    data: Any


def _parts(value: Any) -> list[tuple[str, Any]]:
    """Each with its step as JAX writes it. The notebook need not have JAX."""
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", part) for name, part in zip(value._fields, value, strict=True)]
    if isinstance(value, list | tuple):
        return [(f"[{index}]", part) for index, part in enumerate(value)]
    if isinstance(value, type | ModuleType | FunctionType):
        return []
    slots = pickling.field_names(value) if hasattr(value, "__dataclass_fields__") else ()
    attributes = {name: getattr(value, name) for name in slots} | getattr(value, "__dict__", {})
    return [(f".{name}", part) for name, part in attributes.items()]


def _leaves(name: str, root: Any) -> list[_Leaf]:
    """Its arrays, or if it has none, its tensors."""
    waiting, entered, found, of_torch = [("", root)], {}, [], []
    numpy = sys.modules.get("numpy")
    while waiting:
        path, value = waiting.pop()
        if arrays.is_jax_array(value) or (numpy and type(value) in (numpy.ndarray, numpy.memmap)):
            found.append(_Leaf(name, path, value, sys.modules["numpy"].asarray(arrays.without_key_type(value))))
        elif tensors.has_numpy_form(value):
            of_torch.append(_Leaf(name, path, value, tensors.as_numpy(value)))
        elif id(value) not in entered:
            entered[id(value)] = value
            waiting += ((path + step, part) for step, part in reversed(_parts(value)))
    if not (found or of_torch):
        hint = "make it a NumPy array, or push it without a sharding"
        raise Error(f"nothing was pushed: `{name}` is a {type(root).__name__} that holds no array to shard", hint)
    return found or of_torch


def _describe(places: list[_Leaf]) -> dict[str, Any]:
    """An array that stands in several places becomes one global array."""
    name, path, value, data = places[0]
    described = {"places": [place[:2] for place in places], "shape": data.shape}
    if tensors.is_tensor(value):
        kind = {"requires_grad": value.requires_grad, "is_parameter": tensors.is_parameter(value)}
        return {**described, "tensor": {"dtype": tensors.type_name(value.dtype), **kind}}
    if data.dtype.kind not in "biufc" and data.dtype.type.__module__ != "ml_dtypes":
        raise Error(f"nothing was pushed: JAX has no arrays of {data.dtype}, as `{name}{path}` is")
    return {**described, "dtype": data.dtype.name}


def _check_agreement(plans: list[Answer], sharding: str) -> None:
    first = plans[0]
    for ranks, plan, _ in plans:
        if any(plan[key] != first.value[key] for key in ("layouts", "dtypes")):
            sides = f"{ranks_in_words(first.ranks)} and {ranks_in_words(ranks)}"
            raise Error(f"nothing was pushed: `{sharding}` or JAX's dtypes are not the same on {sides}")
    if lacking := set(first.value["processes"]) - {plan.value["process"] for plan in plans}:
        kind = "PyTorch's" if first.value.get("is_torch") else "JAX's processes"
        raise Error(
            f"nothing was pushed: `{sharding}` also spans {kind} {ranks_in_words(sorted(lacking))}",
            "push to all hosts of the mesh",
        )


def _check_narrowing(leaves: list[_Leaf], dtypes: list[str]) -> list[str]:
    """JAX has 32 bits unless it is told otherwise. Losing digits gives a warning, and losing the value an error."""
    numpy, narrowed = sys.modules["numpy"], defaultdict(list)
    hint = '`jax.config.update("jax_enable_x64", True)` on the hosts keeps 64 bits'
    for (name, path, _, data), dtype in zip(leaves, dtypes, strict=True):
        if data.dtype.name == dtype:
            continue
        narrowed[data.dtype.name, dtype].append(f"`{name}{path}`")
        limits = numpy.iinfo(dtype) if data.dtype.kind in "iu" else numpy.finfo(dtype)
        for part in (data.real, data.imag) if data.dtype.kind == "c" else (data,):
            is_finite = numpy.isfinite(part)
            for extreme in (part.min(initial=0, where=is_finite).item(), part.max(initial=0, where=is_finite).item()):
                if not float(limits.min) <= extreme <= float(limits.max):
                    why = f"`{name}{path}` holds {extreme}, and on the hosts it would be {dtype}"
                    raise Error(f"nothing was pushed: {why}", hint)
    return [
        f"Warning: {', '.join(names[:3])}{f' and {len(names) - 3} more' * (len(names) > 3)} went from {old} to {new}. "
        f"{hint}."
        for (old, new), names in narrowed.items()
    ]


def _send(call: Call, token: str, shards: tuple[Shard, ...], leaves: list[_Leaf], dtypes: list[str]) -> None:
    batch: dict[tuple[int, int], memoryview] = {}
    size = 0
    for at, (number, shard, box) in enumerate(shards):
        data = leaves[number][3]
        piece = data[(*(slice(*edge) for edge in box), ...)]
        dtype = data.dtype.newbyteorder("=") if data.dtype.name == dtypes[number] else dtypes[number]
        batch[number, shard] = arrays.bytes_of(piece.astype(dtype, copy=False))
        size += piece.nbytes
        if size >= BATCH or at + 1 == len(shards):
            call("scatter.stage", {"token": token, "shards": list(batch)}, list(batch.values()))
            batch, size = {}, 0


def scatter(
    caller: Callable[[str | None], Call], targets: str | None, values: Mapping[str, Any], sharding: str
) -> None:
    """`caller` gives a way to call some targets. No variable changes until every host has its shards."""
    check_names(values)
    if not isinstance(sharding, str):
        raise TypeError(f"""sharding is text for the hosts to evaluate, such as "P('x')", not {sharding!r}""")
    places: dict[int, list[_Leaf]] = defaultdict(list)
    for leaf in (leaf for name, root in values.items() for leaf in _leaves(name, root)):
        places[id(leaf.value)].append(leaf)
    leaves, token, call = [each[0] for each in places.values()], secrets.token_hex(8), caller(targets)
    described = pickle.dumps(list(map(_describe, places.values())), 4)
    plans = call("scatter.plan", {"token": token, "sharding": sharding}, [described])
    try:
        _check_agreement(plans, sharding)
        dtypes = plans[0].value["dtypes"]
        warnings = _check_narrowing(leaves, dtypes)
        # Hosts that hold the same shards get them in one message.
        groups: dict[tuple[Shard, ...], list[int]] = defaultdict(list)
        for ranks, plan, _ in plans:
            each = ((number, *shard) for number, boxes in enumerate(plan["shards"]) for shard in enumerate(boxes))
            groups[tuple((number, shard, tuple(map(tuple, box))) for number, shard, box in each)] += ranks
        for shards, ranks in groups.items():
            _send(caller(str(ranks)), token, shards, leaves, dtypes)
        stand_ins = {id(leaf.value): number for number, leaf in enumerate(leaves)}
        push(call, values, to_all=False, scattered=(token, stand_ins))
    except (Error, KeyboardInterrupt):
        with contextlib.suppress(Error):
            call("scatter.discard", {"token": token}, quiet=True)
        raise
    for warning in warnings:
        print(warning, file=sys.stderr)
