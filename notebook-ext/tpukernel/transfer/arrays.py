"""The arrays of NumPy, JAX and PyTorch as bytes. Looking at a value imports none of them."""

from __future__ import annotations

import importlib
import sys
from typing import Any


def instance_of(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_numpy_array(value: Any) -> bool:
    """Whether it is a plain array whose bytes are its content."""
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) and not value.dtype.hasobject


def bytes_of(array: Any) -> memoryview:
    """A NumPy array's bytes in C order, which is a copy only if they don't lie so."""
    if not array.nbytes:
        return memoryview(b"")
    return memoryview(sys.modules["numpy"].ascontiguousarray(array).reshape(-1).view("uint8"))


def is_jax_array(value: object) -> bool:
    return instance_of(value, "jax", "Array")


def without_key_type(array: Any) -> Any:
    """JAX's array, or the integers of an array of random keys, which NumPy has no type for."""
    if not is_jax_array(array):
        return array
    jax = sys.modules["jax"]
    return jax.random.key_data(array) if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) else array


def is_cpu_tensor(value: Any) -> bool:
    """Whether it is a tensor of PyTorch's whose elements lie in this process's memory."""
    if not instance_of(value, "torch", "Tensor"):
        return False
    torch = sys.modules["torch"]
    wraps_others = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not wraps_others and value.device.type == "cpu" and value.layout == torch.strided and not value.is_nested


def is_freed(tensor: Any) -> bool:
    """Whether a CPU tensor's storage has been shrunk under it, as FSDP does. Reading it would crash Python."""
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size() if tensor.numel() else 0
    return bool(tensor.untyped_storage().nbytes() < needed)


def bytes_of_tensor(tensor: Any) -> memoryview:
    """As `bytes_of`. PyTorch has no buffer protocol, and may be installed without NumPy."""
    import ctypes

    if is_freed(tensor):
        raise ValueError("a tensor's memory has been freed")
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    size = dense.numel() * dense.element_size()
    if not size:
        return memoryview(b"")
    memory: Any = (ctypes.c_ubyte * size).from_address(dense.data_ptr())
    memory.owner = dense
    return memoryview(memory).cast("B")


def tensor_from(data: Any, dtype: Any, shape: list[int], order: list[int], requires_grad: bool, copy: bool) -> Any:
    """`data` and `shape` are those of the tensor with its dimensions in `order`."""
    torch = importlib.import_module("torch")
    flat = torch.frombuffer(data, dtype=dtype) if len(data) else torch.empty(0, dtype=dtype, device="cpu")
    tensor = flat.view(shape).permute([order.index(dimension) for dimension in range(len(order))]).detach()
    return (tensor.clone() if copy else tensor).requires_grad_(requires_grad)
