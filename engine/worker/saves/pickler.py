"""Pickles the variables. Arrays' contents stay out of the pickles, which refer to them by number."""

from __future__ import annotations

import io
import linecache
import marshal
import mmap
import os
import sys
from dataclasses import dataclass, field
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from ..compat.jax_values import jitted_parts
from ..frameworks.readiness import is_ready_by
from ..transfer import arrays, classes
from ..transfer.fingerprint import CACHED_FUNCTION, look_up
from ..transfer.pickling import PYTHON, reduce_odd_module, with_globals
from . import format
from .format import LeftOut
from .torch_pickling import TorchContents, name_arrays

# Two variables that share only such objects need not be pickled together.
UNCHANGING = (str, bytes, tuple, frozenset, type, ModuleType, CodeType, BuiltinFunctionType, Enum)
# A copy of one of these would not do what the original does.
SINGLETONS = (("os", "environ"), ("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))
# A view that repeats its elements may be this much larger than the memory under it.
MOST_REPEATED_BYTES = 64 << 20


class Contents:
    """What all the pickles of one save refer to."""

    def __init__(self, namespace: dict[str, Any], deadline: float) -> None:
        self.namespace, self._deadline = namespace, deadline
        self.arrays: list[Any] = []
        self._numbers: dict[int, int] = {}
        self.torch = TorchContents()
        # The lines of code that has no file here, for tracebacks.
        self.sources: dict[str, str] = {}

    def number(self, value: Any) -> int:
        if id(value) not in self._numbers:
            if arrays.is_jax_array(value):
                self._check(value)
            self._numbers[id(value)] = len(self.arrays)
            self.arrays.append(value)
        return self._numbers[id(value)]

    def _check(self, array: Any) -> None:
        if not hasattr(type(array), "addressable_shards") or isinstance(array, sys.modules["jax"].core.Tracer):
            raise LeftOut("it holds a tracer")
        if array.is_deleted():
            raise LeftOut("it holds an array that was donated or deleted")
        if not is_ready_by(array, self._deadline):
            raise LeftOut("it holds a result that is still pending")
        try:
            array.block_until_ready()
        except (RuntimeError, ValueError) as cause:
            raise LeftOut("it holds the result of a computation that failed") from cause


class _Namespace:
    def __reduce__(self) -> Any:
        return format.namespace, ()


class _Globals:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __reduce__(self) -> Any:
        return vars, (self._module,)


def _torch_module_of(function: FunctionType) -> ModuleType | None:
    """PyTorch's hooks are closures that read its modules' switches, so a copy of their globals would go stale."""
    name = str(function.__globals__.get("__name__"))
    module = sys.modules.get(name) if name.startswith("torch.") else None
    return module if getattr(module, "__dict__", None) is function.__globals__ else None


class Saver(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, contents: Contents) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=5)
        self._contents, self._namespace = contents, _Namespace()
        self.arrays: set[int] = set()
        # Those that it names by their ids.
        self.devices: set[int] = set()
        self._singletons = {id(found): name for name in SINGLETONS if (found := look_up(*name)) is not None}

    def _number(self, array: Any) -> int:
        self.arrays.add(number := self._contents.number(array))
        return number

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if arrays.is_numpy_array(value):
            _check_stored_size(value)
            return format.numpy_array, (
                self._number(value),
                value.dtype,
                not value.flags.c_contiguous and value.flags.f_contiguous,
            )
        if (name := self._singletons.get(id(value))) is not None:
            return format.imported, name
        if kind is getattr(sys.modules.get("numpy"), "memmap", None) and value.filename:
            return _reduce_mapped(value)
        if (module := reduce_odd_module(value)) is not None:
            return module
        if kind is CodeType:
            if not os.path.isfile(value.co_filename) and (lines := linecache.getlines(value.co_filename)):
                self._contents.sources[value.co_filename] = "".join(lines)
            return format.code, (PYTHON, marshal.dumps(value))
        if kind is CACHED_FUNCTION and value.__module__ == "__main__":
            return format.cached, (value.__wrapped__, value.cache_parameters())
        if issubclass(kind, io.IOBase) and kind not in (io.BytesIO, io.StringIO):
            # cloudpickle would put a copy of the text in its place.
            raise LeftOut("it holds a file object")
        if issubclass(kind, getattr(sys.modules.get("ipywidgets"), "Widget", ())):
            raise LeftOut("it holds a widget")
        if hasattr(sys.modules.get("jax"), "Array") and (reduced := self._reduce_jaxs(value)) is not None:
            return reduced
        if "torch" in sys.modules and (reduced := self._contents.torch.reduce(value, self._number)) is not None:
            return reduced
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) > 2:
            _, arguments, content, *_ = classes.reduce_class(value, reduced)
            return format.begin_class, (classes.is_copy(value), *arguments), content, None, None, format.finish_class
        if kind is FunctionType and reduced is not NotImplemented and value.__globals__ is self._contents.namespace:
            reduced, _ = with_globals(reduced, self._namespace)
        elif kind is FunctionType and reduced is not NotImplemented and (home := _torch_module_of(value)) is not None:
            reduced, _ = with_globals(reduced, _Globals(home))
        return reduced

    def _reduce_jaxs(self, value: Any) -> Any:
        jax = sys.modules["jax"]
        if isinstance(value, jax.Device):
            self.devices.add(value.id)
            return format.device, (value.platform, value.id)
        if isinstance(value, jax.sharding.SingleDeviceSharding) and value.is_fully_addressable:
            (device,) = value.device_set
            position = jax.local_devices(backend=device.platform).index(device)
            return format.on_own_device, (device.platform, position, value.memory_kind)
        if isinstance(value, jax.Array):
            if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
                if value.is_deleted():
                    raise LeftOut("it holds a key that was donated or deleted")
                return format.keys, (jax.random.key_data(value), jax.random.key_impl(value))
            return format.jax_array, (
                self._number(value),
                value.dtype,
                value.sharding,
                value.weak_type,
                value.committed,
            )
        if (parts := jitted_parts.use(lambda read: read(value))) is not None:
            name = _imported_as(value)
            return (format.jitted, parts) if name is None else (format.imported, name)
        return None

    def shared(self) -> list[Any]:
        """The objects that it has met, and whose sharing with another variable could be noticed."""
        met = (value for _, value in self.memo.copy().values())
        unchanging = (*UNCHANGING, *_libraries_constants())
        return [value for value in met if not (issubclass(type(value), unchanging) or _is_constant(value))]


def _libraries_constants() -> list[type]:
    placing = ("Mesh", "AbstractMesh", "Sharding", "PartitionSpec")
    names = [("numpy", "dtype"), ("jax", "Device"), *(("jax.sharding", name) for name in placing)]
    names += [("torch", name) for name in ("dtype", "device", "layout")]
    return [kind for name in names if isinstance(kind := look_up(*name), type)]


def _is_constant(value: Any) -> bool:
    """A mesh's array of devices, or a module's function."""
    if type(value) is look_up("numpy", "ndarray"):
        return bool(value.dtype.hasobject and not value.flags.writeable)
    return type(value) is FunctionType and _imported_as(value) is not None


def _imported_as(function: Any) -> tuple[str, str] | None:
    """Its module and its name there, unless it is a cell's or has no such name."""
    module, name = getattr(function, "__module__", "__main__"), getattr(function, "__qualname__", "")
    return (module, name) if module != "__main__" and look_up(module, name) is function else None


def _check_stored_size(array: Any) -> None:
    span = sum((length - 1) * abs(stride) for length, stride in zip(array.shape, array.strides, strict=True))
    if array.nbytes > span + MOST_REPEATED_BYTES:
        raise LeftOut("it holds a broadcast or sliding view, which would take far more room than its array")


def _reduce_mapped(array: Any) -> Any:
    """Its file may be far larger than memory, so only the way to it is kept."""
    if not isinstance(array.base, mmap.mmap) or array.mode == "c":
        raise LeftOut("it holds a slice or a private copy of a mapped file")
    mode, order = "r" if array.mode == "r" else "r+", "C" if array.flags.c_contiguous else "F"
    return format.mapped_file, (str(array.filename), array.dtype, mode, array.offset, array.shape, order)


@dataclass(eq=False)
class Group:
    """Variables that share objects, and so have one pickle. One that fails to load then spares the others."""

    # The numbers of each variable's arrays.
    by_name: dict[str, set[int]]
    pickle: bytes
    arrays: set[int]
    devices: set[int]
    merged_into: Group | None = field(default=None, repr=False)

    @property
    def names(self) -> list[str]:
        return list(self.by_name)

    def root(self) -> Group:
        group = self
        while group.merged_into is not None:
            group.merged_into, group = group.merged_into.merged_into or group.merged_into, group.merged_into
        return group


def reason(error: BaseException) -> str:
    text = str(error) if isinstance(error, LeftOut) else f"{type(error).__name__}: {error}"
    return text.partition("\n")[0][:200]


def _order(value: Any) -> int:
    """Unpickling an object can run its class's code, which needs the globals that it uses."""
    return 0 if issubclass(type(value), ModuleType) else 1 if issubclass(type(value), FunctionType | type) else 2


def dump(contents: Contents, values: dict[str, Any]) -> Saver:
    saver = Saver(contents)
    saver.dump(values)
    return saver


def pickle_all(contents: Contents, values: dict[str, Any]) -> tuple[list[Group], dict[str, str]]:
    """Returns the groups in the order of loading, and why each other variable is left out."""
    groups, left_out, holders = list[Group](), dict[str, str](), dict[int, tuple[Any, Group]]()
    for name in sorted(values, key=lambda name: _order(values[name])):
        try:
            saver = dump(contents, {name: values[name]})
        except Exception as error:  # The value's own code runs, and may raise anything.
            left_out[name] = reason(error)
            continue
        groups.append(group := Group({name: saver.arrays}, saver.file.getvalue(), saver.arrays, saver.devices))
        for value in saver.shared():
            earlier, own = holders.setdefault(id(value), (value, group))[1].root(), group.root()
            if earlier is not own:
                own.merged_into, own.pickle, earlier.pickle = earlier, b"", b""
    members: dict[Group, list[Group]] = {}
    for group in groups:
        members.setdefault(group.root(), []).append(group)
    return [_joined(contents, values, each) for each in members.values()], left_out


def _joined(contents: Contents, values: dict[str, Any], groups: list[Group]) -> Group:
    if len(groups) == 1:
        return groups[0]
    by_name = {name: numbers for group in groups for name, numbers in group.by_name.items()}
    saver = dump(contents, {name: values[name] for name in by_name})
    return Group(by_name, saver.file.getvalue(), saver.arrays, saver.devices)


def paths(contents: Contents, values: dict[str, Any]) -> dict[int, str]:
    """By an array's id, where a reader of the save would look for it: `state.params['w']`."""
    found = {id(value): name for name, value in values.items()}
    for name, value in values.items() if "torch" in sys.modules else ():
        try:
            name_arrays(contents.torch, name, value, found)
        except Exception:  # A module's own code runs. Its tensors are saved all the same.
            continue
    if trees := getattr(sys.modules.get("jax"), "tree_util", None):
        for name, value in values.items():
            try:
                leaves = trees.tree_flatten_with_path(value)[0]
            except Exception:  # A node's own code runs. Its arrays are saved all the same.
                continue
            for path, leaf in leaves:
                if hasattr(type(leaf), "dtype"):
                    found.setdefault(id(leaf), name + trees.keystr(path))
    return found
