"""Values as a pickle in pieces, so that large arrays and strings of bytes are sent from where they lie."""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import importlib
import io
import keyword
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from . import arrays, classes, pytrees, tensors
from .fingerprint import CACHED_FUNCTION, look_up

if TYPE_CHECKING:
    from pickle import Pickler
else:
    try:
        from cloudpickle import Pickler
    except ImportError:  # A host needs it only for functions and classes.
        from pickle import Pickler

Buffer = bytes | bytearray | memoryview

PYTHON = "{}.{}".format(*sys.version_info)
# What this package is called at each end.
PACKAGES = ("tpukernel.transfer", "tpukernel_worker.transfer")
# Below this, a copy costs less than a buffer of its own.
SMALL = 32 << 10
# Once so much has been copied, arrays down to `TINY` get buffers of their own too, up to so many.
MOST_COPIED, TINY, MOST_BUFFERS = 4 << 20, 2 << 10, 200_000
PIECE = 1 << 20
LONGEST_BRIEF = 200

# The module and name of the class that each stand-in is for. Its values have that class again where it is known.
_origins: dict[type, tuple[str, str]] = {}


class _Pieces:
    """A file that keeps large writes as they are."""

    def __init__(self) -> None:
        self.pieces: list[Buffer] = []
        self.size = 0
        self._open: bytearray | None = None

    def write(self, data: Any) -> None:
        self.size += len(data)
        if len(data) >= PIECE:
            self.pieces.append(data)
            self._open = None
        elif self._open is None:
            self._open = bytearray(data)
            self.pieces.append(self._open)
        else:
            self._open += data


class _Joined(io.RawIOBase):
    def __init__(self, pieces: Iterable[Buffer]) -> None:
        self._pieces = collections.deque(memoryview(piece) for piece in pieces)

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        if not self._pieces:
            return 0
        piece = self._pieces.popleft()
        size = min(len(piece), len(target))
        target[:size] = piece[:size]
        if size < len(piece):
            self._pieces.appendleft(piece[size:])
        return size


def is_code(value: object) -> bool:
    """Whether it is a function or a class, or wraps one as `jax.jit` does."""
    return isinstance(value, FunctionType | type) or (callable(value) and "__wrapped__" in dir(value))


def brief(value: object) -> str | None:
    """Lets a host see that its own simple value equals the notebook's."""
    if isinstance(value, ModuleType):
        return value.__name__
    is_short = type(value) is str and len(value) <= LONGEST_BRIEF
    if type(value) is int:
        return hex(value)
    return ascii(value) if is_short or type(value) in (bool, float, type(None)) else None


def reduce_odd_module(value: Any) -> Any:
    """cloudpickle knows no module that has a class of its own, such as `torch.backends.cudnn`. `None` for the rest."""
    if type(value) is ModuleType or not issubclass(type(value), ModuleType):
        return None
    name = getattr(value, "__name__", "")
    return (importlib.import_module, (name,)) if sys.modules.get(name) is value else None


class Packer(Pickler):
    """After `dump`, the pickle is `stream` and `buffers`."""

    def __init__(self) -> None:
        file, buffers, stand_ins = _Pieces(), list[Buffer](), dict[pickle.PickleBuffer, memoryview]()

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer not in stand_ins and len(buffer.raw()) < SMALL:
                return True
            buffers.append(stand_ins.pop(buffer) if buffer in stand_ins else buffer.raw())
            file.size += len(buffers[-1])
            return False

        super().__init__(file, protocol=5, buffer_callback=is_in_band)
        self.stream, self.buffers, self._file, self._stand_ins = file.pieces, buffers, file, stand_ins
        self._copied = 0
        # Bytecode runs only on the version of Python that made it.
        self.python: str | None = None

    @property
    def size(self) -> int:
        return self._file.size

    def digest(self) -> str:
        hashed = hashlib.sha256()
        for piece in (*self.stream, *self.buffers):
            hashed.update(piece)
        return hashed.hexdigest()

    def reducer_override(self, value: Any) -> Any:
        if arrays.is_numpy_array(value):
            return self.reduce_array(value)
        if tensors.is_dtensor(value) or tensors.is_xla_tensor(value):
            return tensors.finished, (self.elements_of(value), value.requires_grad, tensors.is_parameter(value))
        if type(value) is getattr(sys.modules.get("torch"), "Tensor", None):
            return self._reduce_tensor(value)
        if (origin := _origins.get(type(value))) is not None:
            return record, (*origin, value._fields, tuple(value))
        if (module := reduce_odd_module(value)) is not None:
            return module
        if type(value) is CodeType:
            self.python = PYTHON
        if type(value) is CACHED_FUNCTION and value.__module__ == "__main__":
            # It would go by its name, and become whatever has that name at the other end.
            return cached, (value.__wrapped__, value.cache_parameters())
        pytrees.warn_if_keys_stay_behind(value)
        inherited = getattr(super(), "reducer_override", None)
        reduced = NotImplemented if inherited is None else inherited(value)
        has_state = isinstance(reduced, tuple) and len(reduced) > 2
        return classes.reduce_class(value, reduced) if has_state and isinstance(value, type) else reduced

    def _writable(self, data: memoryview) -> pickle.PickleBuffer:
        """Pickle sees a stand-in that is writable, and so makes what arrives writable."""
        is_one_of_many = self._copied > MOST_COPIED and len(self.buffers) < MOST_BUFFERS
        if len(data) < (TINY if is_one_of_many else SMALL):
            self._copied += len(data)
            return pickle.PickleBuffer(bytearray(data))
        buffer = pickle.PickleBuffer(bytearray(1))
        self._stand_ins[buffer] = data
        return buffer

    def reduce_array(self, array: Any) -> Any:
        """NumPy's own way copies bfloat16, keeps an array read-only, and differs between its versions."""
        is_transposed = array.flags.f_contiguous and not array.flags.c_contiguous
        buffer = self._writable(arrays.bytes_of(array.T if is_transposed else array))
        return type(array), (array.shape, array.dtype, buffer, 0, None, "F" if is_transposed else "C")

    def elements_of(self, tensor: Any) -> Any:
        """What travels for a `DTensor` or an XLA tensor. As it is, it would start a runtime where it arrives."""
        if tensors.is_dtensor(tensor) and tensor.device_mesh.size() > 1:
            raise ValueError("this process has only a part of a DTensor in it; use its `full_tensor()`")
        with sys.modules["torch"].no_grad():
            local = tensor.to_local() if tensors.is_dtensor(tensor) else getattr(tensor, "global_tensor", tensor)
            return local.cpu().detach()

    def _reduce_tensor(self, tensor: Any) -> Any:
        """PyTorch's own way copies the whole storage behind a view, and writes its address."""
        if not arrays.is_cpu_tensor(tensor) or tensor.is_quantized or vars(tensor) or 0 in tensor.stride():
            return NotImplemented
        order = sorted(range(tensor.ndim), key=lambda dimension: -tensor.stride(dimension))
        in_order = tensor.detach().permute(order)
        data = arrays.bytes_of_tensor(in_order)
        layout = tensor.dtype, list(in_order.shape), order
        return arrays.tensor_from, (self._writable(data), *layout, tensor.requires_grad, len(data) < SMALL)


class Unpacker(pickle.Unpickler):
    """Arrays use `buffers` as their memory."""

    def __init__(self, stream: Iterable[Buffer], buffers: Iterable[Buffer]) -> None:
        super().__init__(io.BufferedReader(_Joined(stream)), buffers=buffers)
        self.arrivals = classes.Arrivals()
        self.scattered: Sequence[Any] = ()

    def find_class(self, module: str, name: str) -> Any:
        package, _, last = module.rpartition(".")
        found = super().find_class(f"{__package__}.{last}" if package in PACKAGES else module, name)
        if found is scattered:
            return self.scattered.__getitem__
        if found is classes.begin:
            return self.arrivals.begin
        return self.arrivals.finish if found is classes.finish else found


def with_globals(by_value: Any, namespace: object) -> tuple[Any, dict[str, Any]]:
    """cloudpickle would give a function a private copy of the globals that it uses. This gives it `namespace`, and
    returns those globals too."""
    make, (code, _, *others), (attributes, slots), *rest = by_value
    state = attributes, {**slots, "__globals__": {}}
    return (make, (code, namespace, *others), state, *rest), slots["__globals__"]


class MainGlobals:
    """Arrives as the namespace in which cells run."""

    def __reduce__(self) -> Any:
        return main_globals, ()


# What the pickles call when they are loaded.


def main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def spanning(path: str, dtype: Any) -> Any:
    """An array whose shards travel apart from the pickle. Whoever assembles them supplies this function."""
    raise NotImplementedError


def scattered(number: int) -> Any:
    """A global array whose shards came ahead of the pickle. The `Unpacker` has it."""
    raise NotImplementedError


def record(module: str, name: str, fields: tuple[str, ...], values: Sequence[Any]) -> Any:
    """A pytree's node. Importing its class could import JAX, so it has that class only if it is here already."""
    known = look_up(module, name)
    if isinstance(known, type) and getattr(known, "_fields", None) == fields:
        return tuple.__new__(known, values)
    if isinstance(known, type) and dataclasses.is_dataclass(known) and field_names(known) == fields:
        node: Any = object.__new__(known)
        for field, value in zip(fields, values, strict=True):
            object.__setattr__(node, field, value)
        return node
    if all(field.isidentifier() and not keyword.iskeyword(field) and field[0] != "_" for field in fields):
        return _stand_in(module, name, fields)(*values)
    return dict(zip(fields, values, strict=True))


def field_names(dataclass: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(dataclass))


@functools.cache
def _stand_in(module: str, name: str, fields: tuple[str, ...]) -> Any:
    last = name.rpartition(".")[2]
    kind = collections.namedtuple(last if last.isidentifier() else "Node", fields)  # type: ignore[misc]
    _origins[kind] = module, name
    return kind
