"""PyTorch's tensors as NumPy's arrays and back, in the same memory. Looking at a value imports neither."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from .arrays import bytes_of_tensor, instance_of, is_cpu_tensor, is_freed

# A type that NumPy lacks, such as bfloat16, is a record whose one field has its bits and PyTorch's name for it.
PREFIX = "torch."
NUMPYS_TYPES = {
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}


def is_tensor(value: object) -> bool:
    return instance_of(value, "torch", "Tensor")


def is_dtensor(value: object) -> bool:
    """torch_xla's `XLAShardedTensor` is one by its class alone."""
    return instance_of(value, "torch.distributed.tensor", "DTensor") and not hasattr(value, "global_tensor")


def is_xla_tensor(value: Any) -> bool:
    return "torch_xla" in sys.modules and is_tensor(value) and value.device.type == "xla" and not is_dtensor(value)


def is_parameter(value: object) -> bool:
    return instance_of(value, "torch.nn", "Parameter")


def has_numpy_form(value: Any) -> bool:
    return is_cpu_tensor(value) and not value.is_quantized and "numpy" in sys.modules


def as_numpy(tensor: Any) -> Any:
    """`Tensor.numpy` would forbid resizing its storage for good."""
    if is_freed(tensor):
        raise ValueError("a tensor's memory has been freed")
    plain, numpy = tensor.detach().resolve_conj().resolve_neg(), sys.modules["numpy"]
    name, size = type_name(plain.dtype), plain.element_size()
    dtype = numpy.dtype(name if name in NUMPYS_TYPES else [(PREFIX + name, f"i{size}")])
    if not plain.numel():
        return numpy.empty(plain.shape, dtype)
    whole = plain.new_empty(0, dtype=sys.modules["torch"].uint8).set_(plain.untyped_storage())
    strides = [stride * size for stride in plain.stride()]
    return numpy.ndarray(plain.shape, dtype, bytes_of_tensor(whole), plain.storage_offset() * size, strides)


def _foreign_type(dtype: Any) -> str | None:
    names: tuple[str, ...] = getattr(dtype, "names", None) or ()
    return names[0].removeprefix(PREFIX) if len(names) == 1 and names[0].startswith(PREFIX) else None


def type_name(dtype: Any) -> str:
    """Of NumPy's, JAX's or PyTorch's dtype."""
    return _foreign_type(dtype) or str(dtype).removeprefix(PREFIX)


def holds_bits(dtype: Any) -> bool:
    return _foreign_type(dtype) is not None


def from_numpy(array: Any) -> Any:
    torch, name = importlib.import_module("torch"), _foreign_type(array.dtype)
    return torch.from_numpy(array.view(array.dtype[0])).view(getattr(torch, name)) if name else torch.from_numpy(array)


def as_numbers(array: Any) -> Any:
    """An array that NumPy can compute with. It is a wider copy of one that holds bits, so give it a piece at a time."""
    if not holds_bits(array.dtype):
        return array
    tensor = from_numpy(array.copy())
    return (tensor.cfloat() if tensor.is_complex() else tensor.float()).numpy()


def finished(tensor: Any, requires_grad: bool, as_parameter: bool) -> Any:
    """Pickles call it, with a tensor or an array."""
    torch = importlib.import_module("torch")
    tensor = tensor if is_tensor(tensor) else from_numpy(tensor)
    return torch.nn.Parameter(tensor, requires_grad) if as_parameter else tensor.requires_grad_(requires_grad)


def itself(value: Any) -> Any:
    """Pickles call it, for a value that stands in for another."""
    return value


def parts_of(value: Any) -> list[tuple[str, Any]] | None:
    """What a module or an optimiser consists of, by the names that its user knows."""
    if instance_of(value, "torch.nn.parallel", "DistributedDataParallel"):
        return [(".module", value.module)]
    if instance_of(value, "torch.nn", "Module"):
        own = {"recurse": False, "remove_duplicate": False}
        named = [*value.named_parameters(**own), *value.named_buffers(**own), *value.named_children()]
        named += sorted((name, part) for name, part in vars(value).items() if not name.startswith("_"))
        return [(f"[{name}]" if name.isdigit() else f".{name}", part) for name, part in named]
    if instance_of(value, "torch.optim", "Optimizer"):
        # Its own `state` has tensors for keys.
        state = sys.modules["torch.optim"].Optimizer.state_dict(value)
        return [(f".state_dict()[{key!r}]", part) for key, part in state.items()]
    return None
