"""A hash of a value's type and content, which equal values share although their pickles differ.

Pickles differ with the order of sets and dicts, with which objects are shared, with addresses, and for each host's
copy of a class. `==` won't do: it is not defined for arrays, NaN or most objects, and it takes 1 for 1.0.
"""

from __future__ import annotations

import copyreg
import enum
import functools
import hashlib
import inspect
import marshal
import os
import sys
from collections import OrderedDict
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

from . import arrays, tensors

NUMBERS = frozenset({bool, int, float, complex, type(None)})
CACHED_FUNCTION: Any = type(functools.cache(len))
# Hashing a string up to this length again costs less than remembering it.
SHORT = 256
# Deeper than any pickle goes. Only an object that makes new parts for ever gets there.
DEEPEST = 100_000
# The flags of a code object that say how it is called, and not where it was compiled.
CALLING_FLAGS = 0x2AC
HEAP_TYPE = 1 << 9

# Yields each part of a value, is sent that part's digest, and returns the value's.
Steps = Generator[Any, bytes, bytes]

_THIS_PROCESS = os.urandom(16)


def look_up(module: str, name: str) -> Any:
    """What has this qualified name in a module that is already imported, or `None`."""
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _is_code(attribute: object) -> bool:
    return callable(attribute) or hasattr(type(attribute), "__get__")


def _attributes(kind: type) -> dict[str, Any]:
    """A class's attributes, less those that Python keeps for itself."""
    members = kind.__members__ if issubclass(kind, enum.Enum) else ()
    return {
        name: attribute
        for name, attribute in vars(kind).items()
        if name not in members
        and name not in ("__dict__", "__weakref__", "__annotate_func__", "_abc_impl")
        and (_is_code(attribute) or not (name.startswith("_") and name.endswith("_")))
    }


def class_variables(kind: type) -> dict[str, Any]:
    """The attributes of a class that are data, and so may change while it stays the same class."""
    return {name: attribute for name, attribute in _attributes(kind).items() if not _is_code(attribute)}


def _class_definition(kind: type) -> Any:
    code = {name: attribute for name, attribute in _attributes(kind).items() if _is_code(attribute)}
    fields = list(inspect.get_annotations(kind))
    members = kind.__members__ if issubclass(kind, enum.Enum) else {}
    values = [(name, member.value) for name, member in members.items()]
    return kind.__qualname__, type(kind), kind.__bases__, code, fields, values


def _is_known_by_name(value: Any) -> bool:
    if isinstance(value, type) and not value.__flags__ & HEAP_TYPE:
        return True
    return value.__module__ != "__main__" and look_up(value.__module__, value.__qualname__) is value


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _function_parts(function: FunctionType) -> Any:
    scope = function.__globals__
    # A function that was unpickled has globals of its own, which are a part of it.
    is_a_modules = scope is getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", None)
    used = {} if is_a_modules else {name: scope[name] for name in _names_in(function.__code__) & scope.keys()}
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    return function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), closure, used


def _code_parts(code: CodeType) -> Any:
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & CALLING_FLAGS
    return code.co_code, code.co_consts, getattr(code, "co_exceptiontable", None), names, signature


def _reduced(value: Any) -> Any:
    reduce = copyreg.dispatch_table.get(type(value))
    reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return getattr(value, "__module__", None), reduced
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    if isinstance(value, dict) and not isinstance(value, OrderedDict) and len(parts) > 4 and parts[4] is not None:
        parts[4] = dict(parts[4])
    if isinstance(value, set | frozenset) and type(value).__reduce__ in (set.__reduce__, frozenset.__reduce__):
        parts[1] = frozenset(value)
    return parts


def _hash(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()


class _Memory(NamedTuple):
    data: memoryview
    # Where it lies, unless it is a copy.
    address: int | None


@dataclass(slots=True)
class _Visit:
    # It is kept so that no other object can take its id.
    value: object
    steps: Steps
    depth: int
    # The depth of the outermost container that it leads back to.
    reaches: int
    # Once the visit is over, this stays only if the value leads back to it, or further.
    container: _Visit | None
    digest: bytes | None = None


class Fingerprinter:
    """Call it with values that don't change meanwhile. What they share is hashed once."""

    def __init__(self, *, with_class_variables: bool = True) -> None:
        self._with_class_variables = with_class_variables
        self._visits: dict[int, _Visit] = {}
        self._path: list[_Visit] = []
        self._memories: dict[tuple[int, int], bytes] = {}

    def __call__(self, value: object) -> bytes:
        digest: Any = self._enter(value)
        while self._path:
            try:
                part = self._path[-1].steps.send(digest)
            except StopIteration as finished:
                digest = self._leave(finished.value)
            else:
                digest = self._enter(part)
        return bytes(digest)

    def _enter(self, value: Any) -> bytes | None:
        """The value's digest if it is at hand. Otherwise its visit begins."""
        kind, depth = type(value), len(self._path)
        if kind in NUMBERS or (kind in (str, bytes) and len(value) <= SHORT):
            return _hash(b"plain", marshal.dumps(value, 0))
        if kind is _Memory:
            return self._hash_memory(value)
        if id(value) in self._visits:
            return self._refer_to(self._visits[id(value)])
        if depth > DEEPEST:
            return _hash(os.urandom(16))
        visit = _Visit(value, self._steps(value), depth, depth, self._path[-1] if depth else None)
        self._visits[id(value)] = visit
        self._path.append(visit)
        return None

    def _leave(self, digest: bytes) -> bytes:
        visit = self._path.pop()
        visit.digest = digest
        if visit.reaches == visit.depth:
            visit.container = None
        else:
            self._path[-1].reaches = min(self._path[-1].reaches, visit.reaches)
        return digest

    def _refer_to(self, visit: _Visit) -> bytes:
        """The digest of a value in a cycle means something only together with the containers that it leads back to."""
        chain = []
        while visit.digest is not None and visit.container is not None:
            chain.append(visit.digest)
            visit = visit.container
        if visit.digest is not None:
            return _hash(b"inside", visit.digest, *chain) if chain else visit.digest
        self._path[-1].reaches = min(self._path[-1].reaches, visit.depth)
        return _hash(b"above %d " % (len(self._path) - visit.depth), *chain)

    def _hash_memory(self, memory: _Memory) -> bytes:
        if memory.address is None:
            return hashlib.sha256(memory.data).digest()
        key = memory.address, len(memory.data)
        if key not in self._memories:
            self._memories[key] = hashlib.sha256(memory.data).digest()
        return self._memories[key]

    def _steps(self, value: Any) -> Steps:
        kind = type(value)
        label = f"{kind.__name__} ".encode()
        if kind in (str, bytes, bytearray):
            return _hash(label, value.encode("utf-8", "surrogatepass") if kind is str else value)
        if kind in (list, tuple) and NUMBERS.issuperset(map(type, value)):
            return _hash(b"plain", marshal.dumps(value, 0))
        digests = []
        if kind in (list, tuple, set, frozenset):
            for part in value:
                digests.append((yield part))
            return _hash(label, *(digests if kind in (list, tuple) else sorted(digests)))
        if kind in (dict, MappingProxyType):
            items = []
            for key, part in value.items():
                items.append(((yield key), part))
            for key_digest, part in sorted(items, key=lambda item: item[0]):
                digests.append(key_digest + (yield part))
            return _hash(label, *sorted(digests))
        # Reading one of these could wait for other hosts.
        if arrays.is_jax_array(value) or tensors.is_dtensor(value) or tensors.is_xla_tensor(value):
            return self.opaque(value)
        try:
            parts = self.parts(value)
        except Exception:  # An object's own way to pickle can raise anything.
            return self.opaque(value)
        return _hash(b"object ", label, (yield parts))

    def opaque(self, value: object) -> bytes:
        """The digest of what can't be looked into, and so equals only itself."""
        return _hash(b"identity", _THIS_PROCESS, b"%d" % id(value))

    def parts(self, value: Any) -> Any:
        """Simpler values that say all that there is to say of this one."""
        if arrays.is_numpy_array(value):
            address = value.ctypes.data if value.flags.c_contiguous else None
            return value.shape, value.dtype, _Memory(arrays.bytes_of(value), address)
        if arrays.is_cpu_tensor(value):
            return type(value), vars(value), str(value.dtype), tuple(value.shape), value.requires_grad, _elements(value)
        if isinstance(value, type | FunctionType) and _is_known_by_name(value):
            return value.__module__, value.__qualname__
        if isinstance(value, type):
            return _class_definition(value), class_variables(value) if self._with_class_variables else None
        if isinstance(value, FunctionType):
            return _function_parts(value)
        if isinstance(value, CodeType):
            return _code_parts(value)
        if isinstance(value, ModuleType):
            return value.__name__ if sys.modules.get(value.__name__) is value else vars(value)
        if isinstance(value, CACHED_FUNCTION):
            return value.__wrapped__, value.cache_parameters()
        if isinstance(value, classmethod | staticmethod):
            return value.__func__
        if isinstance(value, property):
            return value.fget, value.fset, value.fdel
        if inspect.ismethod(value):
            return value.__func__, value.__self__
        if inspect.ismemberdescriptor(value):
            return value.__name__
        return _reduced(value)


def _elements(tensor: Any) -> Any:
    if tensor.is_quantized:
        return str(tensor.qscheme()), tensor.int_repr(), tensor.dequantize()
    lies_as_read = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return _Memory(arrays.bytes_of_tensor(tensor), tensor.data_ptr() if lies_as_read else None)


def same(first: object, second: object) -> bool:
    fingerprint = Fingerprinter()
    return first is second or fingerprint(first) == fingerprint(second)
