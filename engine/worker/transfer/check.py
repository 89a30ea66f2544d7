"""The host's side of `%pxcheck`: a value as a list of its parts, with hashes. `client/src/agreement` compares them."""

from __future__ import annotations

import cmath
import collections
import dataclasses
import hashlib
import sys
from collections.abc import Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

from ..frameworks.readiness import NotReady, Waiter, shape_and_type
from ..shell import Shell
from . import arrays, global_tensors, names, replicas, tensors, trees
from .calls import Answer, plain
from .fingerprint import Fingerprinter
from .pickling import is_code
from .replicas import Reading

# A container with more simple values than this, or with more parts of any kind, is compared as a whole.
MOST_SIMPLE = 32
MOST_PARTS = 4096
SEQUENCES = (list, tuple, collections.deque)


@dataclasses.dataclass
class Part:
    """A leaf or a container. `Part` in `client/src/agreement/mod.rs` says what its fields mean."""

    path: str
    form: str
    parent: str | None
    reading: Reading = dataclasses.field(default_factory=Reading)
    is_leaf: bool = True
    layout: tuple[str, str] | None = None
    obstacle: dict[str, str] | None = None

    def as_json(self) -> dict[str, Any]:
        fields = {**vars(self), **vars(self.reading), "reading": None}
        return {name: value for name, value in fields.items() if value}


class Content(Fingerprinter):
    """Hashes what we don't take apart. It leaves out global arrays and what can't be read, and lists them."""

    def __init__(self) -> None:
        super().__init__(with_class_variables=False)
        # Each with a step for its path.
        self.arrays: list[tuple[str, Any]] = []
        self.unreadable: list[Any] = []

    def opaque(self, value: object) -> bytes:
        if arrays.is_jax_array(value) or global_tensors.is_elsewhere(value):
            self.arrays.append((f"<array {len(self.arrays) + 1}>", value))
        else:
            self.unreadable.append(value)
        return type(value).__name__.encode()

    def parts(self, value: Any) -> Any:
        if isinstance(value, getattr(sys.modules.get("jax"), "Device", ())):
            return None  # Each host has its own.
        if isinstance(value, type):
            return value.__module__, value.__qualname__
        if dataclasses.is_dataclass(value):  # Flax's modules also keep counters that are no part of them.
            return type(value), trees.attributes(value)
        if is_code(value) and not isinstance(value, FunctionType):
            return value.__wrapped__
        return super().parts(value)


def _attributes(value: Any) -> dict[str, Any] | None:
    """An object's attributes, if they are all that its pickle would hold."""
    if is_code(value):
        return None
    if type(value) is SimpleNamespace or dataclasses.is_dataclass(value):
        return trees.attributes(value)
    kind: Any = type(value)
    if kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__:
        return None
    try:
        _, arguments, state, items, pairs = value.__reduce_ex__(4)
    except Exception:  # An object's own way to pickle can raise anything.
        return None
    # With slots, the state is a pair of dicts.
    states = [each for each in (state if type(state) is tuple else [state]) if each is not None]
    if len(arguments) > 1 or items or pairs or not all(type(each) is dict for each in states):
        return None
    return {str(name): attribute for each in states for name, attribute in each.items()}


def _is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and (type(value) in (numpy.ndarray, numpy.memmap) or isinstance(value, numpy.generic))


def _of_numbers(digest: bytes, values: Any) -> Reading:
    numbers = [value for value in values if isinstance(value, float | complex) and not cmath.isfinite(value)]
    has_nan, has_infinity = any(map(cmath.isnan, numbers)), any(map(cmath.isinf, numbers))
    return Reading({0: replicas.short(digest)}, has_nan=has_nan, has_infinity=has_infinity)


def _sharding_in_words(sharding: Any) -> str:
    if isinstance(sharding, global_tensors.Sharding):
        return sharding.words
    devices = len(sharding.device_set)
    place = "one host" if sharding.is_fully_addressable else "several hosts"
    if hasattr(sharding, "spec") and hasattr(sharding, "mesh"):
        return f"P{tuple(sharding.spec)} of the mesh {dict(sharding.mesh.shape)} on {place}"
    return "on one device" if devices == 1 else f"on {devices} devices of {place}"


def _merged(whole: Part, parts: list[Part]) -> list[Part]:
    """Folds into `whole` all but JAX's arrays, and what has to be named."""
    hashed, kept = hashlib.sha256(repr(whole.reading.digests).encode()), []
    for part in sorted(parts, key=lambda part: part.path):
        if part.layout or part.obstacle:
            kept.append(dataclasses.replace(part, parent=whole.path))
            continue
        hashed.update(ascii((part.path, part.form, part.reading.digests)).encode())
        whole.reading.has_nan |= part.reading.has_nan
        whole.reading.has_infinity |= part.reading.has_infinity
    whole.reading.digests, whole.is_leaf = {0: replicas.short(hashed.digest())}, True
    return [whole, *kept]


class _Walk:
    def __init__(self) -> None:
        self._waiter = Waiter()
        self._ancestors: set[int] = set()
        # Objects can refer to each other in every way, so each is entered once.
        self._objects: dict[int, object] = {}

    def parts(self, value: Any, path: str, parent: str | None) -> list[Part]:
        part = Part(path, type(value).__name__, parent)
        if id(value) in self._ancestors or id(value) in self._objects:
            part.form, part.is_leaf = f"a second reference to a {part.form}", False
            return [part]
        self._ancestors.add(id(value))
        try:
            return self._describe(value, part)
        except (NotReady, RecursionError):
            raise
        except Exception as cause:  # A computation that failed, or the user's own code.
            part.obstacle = {"unreadable": f"{type(cause).__name__}: {cause}".partition("\n")[0][:200]}
            return [part]
        finally:
            self._ancestors.remove(id(value))

    def _describe(self, value: Any, part: Part) -> list[Part]:
        if type(value) in trees.SIMPLE:
            part.reading = _of_numbers(Fingerprinter()(value), [value])
            return [part]
        if tensors.is_tensor(value):
            value = global_tensors.readable(value)
        if arrays.is_jax_array(value) or type(value) is global_tensors.GlobalTensor:
            return self._global_array(value, part)
        if tensors.has_numpy_form(value):
            part.form, part.reading = f"PyTorch's {shape_and_type(value)}", replicas.read_numpy(tensors.as_numpy(value))
            return [part]
        if (children := tensors.parts_of(value)) is not None:
            self._objects[id(value)] = value
            return self._container(part, children)
        if arrays.instance_of(value, "torch.distributed", "ProcessGroup") or arrays.instance_of(
            value, "torch.distributed.device_mesh", "DeviceMesh"
        ):
            return [part]  # Each host has its own place in it.
        if _is_numpy(value):
            return self._numpy_array(sys.modules["numpy"].asarray(value), part)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._container(part, [(f".{name}", each) for name, each in zip(value._fields, value, strict=True)])
        if not isinstance(value, dict) and type(value) not in SEQUENCES and (node := trees.take_apart(value)):
            # Static fields hold functions and JAX's own state, of which what can be read is compared.
            static = Content()
            part.reading.digests[0] = replicas.short(static(node.static))
            return self._container(part, node.children + static.arrays)
        if isinstance(value, (*SEQUENCES, Mapping)):
            return self._collection(value, part)
        if (attributes := _attributes(value)) is not None:
            self._objects[id(value)] = value
            return self._container(part, [(f".{name}", each) for name, each in sorted(attributes.items())])
        return self._whole(value, part)

    def _global_array(self, value: Any, part: Part) -> list[Part]:
        part.form = shape_and_type(value)
        if value.is_deleted():
            part.obstacle = {"deleted": ""}
            return [part]
        array = arrays.without_key_type(value)
        self._waiter.wait(array, lambda: f"`{part.path}`")
        part.layout = replicas.layout_of(array.sharding, array.shape).digest, _sharding_in_words(value.sharding)
        part.reading = replicas.read_shards(array, finite=True, as_replica=True)
        return [part]

    def _numpy_array(self, array: Any, part: Part) -> list[Part]:
        part.form = f"NumPy's {shape_and_type(array)}"
        if array.dtype.names:
            return self._container(part, [(f"[{name!r}]", array[name]) for name in array.dtype.names])
        if array.dtype.hasobject:
            return self._container(part, [(f".flat[{index}]", each) for index, each in enumerate(array.flat)])
        part.reading = replicas.read_numpy(array)
        return [part]

    def _collection(self, value: Any, part: Part) -> list[Part]:
        is_mapping = isinstance(value, Mapping)
        members = value.values() if is_mapping else value
        if not is_mapping:
            part.form += f" of {len(value)}"
        if len(value) > MOST_SIMPLE and all(type(member) in trees.SIMPLE for member in members):
            part.reading = _of_numbers(Content()(dict(value) if is_mapping else list(value)), members)
            return [part]
        if isinstance(value, collections.OrderedDict):
            part.reading.digests[0] = replicas.short(Content()(list(value)))
        if not is_mapping:
            return self._container(part, [(f"[{index}]", member) for index, member in enumerate(value)])
        children = [(f"[{key!r}]", member) for key, member in value.items()]
        return self._container(part, sorted(children, key=lambda child: child[0]))

    def _inside(self, part: Part, children: list[tuple[str, Any]]) -> list[Part]:
        return [each for step, child in children for each in self.parts(child, part.path + step, part.path)]

    def _container(self, part: Part, children: list[tuple[str, Any]]) -> list[Part]:
        part.is_leaf = False
        inside = self._inside(part, children)
        return _merged(part, inside) if len(children) > MOST_PARTS else [part, *inside]

    def _whole(self, value: Any, part: Part) -> list[Part]:
        content = Content()
        part.reading = _of_numbers(content(value), value if isinstance(value, set | frozenset) else [value])
        if arrays.is_cpu_tensor(value) and (value.is_floating_point() or value.is_complex()):
            part.reading.has_nan, part.reading.has_infinity = bool(value.isnan().any()), bool(value.isinf().any())
        if content.unreadable:
            part.obstacle = {"opaque": type(content.unreadable[0]).__name__}
        return [part, *self._inside(part, content.arrays)]


def _parts_of(shell: Shell, name: str) -> list[Part]:
    try:
        value = names.find(shell, name, "check")
    except names.ABSENT as cause:
        return [Part(name, "nothing", None, obstacle={"absent": f"{type(cause).__name__}: {cause}"[:200]})]
    try:
        return _Walk().parts(value, name, None)
    except RecursionError:
        raise plain(RecursionError(f"`{name}` is nested too deeply to check"), "check its parts") from None


def run(shell: Shell, buffers: object, variables: list[str]) -> Answer:
    return [[part.as_json() for part in _parts_of(shell, name)] for name in variables], ()
