"""How a save holds PyTorch's values. As with `torch.save`, tensors that share their memory do so again."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from ..compat.torch_fsdp import fully_sharded
from ..compat.torch_values import data_parallel_state, group_finder, hook_reader
from ..transfer import global_tensors, tensors
from ..transfer.arrays import instance_of, is_freed
from . import format
from .format import LeftOut

UNPICKLED = "it holds a fully sharded model, which can't be pickled; keep its `state_dict()`"
DEEPEST_NAMED = 12


class TorchContents:
    """It gives the same array for a storage each time, since a variable may be pickled twice."""

    def __init__(self) -> None:
        self._storages: dict[tuple[int, int], Any] = {}
        # By its id, an XLA tensor and what was read of it.
        self._read: dict[int, tuple[Any, tuple[Any, ...]]] = {}

    def known_array(self, tensor: Any) -> Any:
        """That which holds exactly this tensor, if there is one."""
        if not (tensors.has_numpy_form(tensor) and tensor.is_contiguous()):
            return None
        array = self._storages.get((tensor.data_ptr(), tensor.numel() * tensor.element_size()))
        return array if array is not None and array.shape == tuple(tensor.shape) else None

    def arrays(self) -> list[Any]:
        return list(self._storages.values())

    def _storage_of(self, tensor: Any) -> Any:
        storage, torch = tensor.untyped_storage(), sys.modules["torch"]
        if is_freed(tensor):
            raise LeftOut("it holds a tensor whose memory has been freed")
        if (key := (storage.data_ptr(), size := storage.nbytes())) not in self._storages:
            dtype = torch.uint8 if size % tensor.element_size() else tensor.dtype
            whole = torch.empty(0, dtype=dtype, device="cpu").set_(storage)
            is_all = tensor.is_contiguous() and whole.numel() == tensor.numel()
            self._storages[key] = tensors.as_numpy(whole.view(tensor.shape) if is_all else whole)
        return self._storages[key]

    def _of_xla(self, tensor: Any) -> tuple[Any, ...]:
        if id(tensor) not in self._read:
            try:
                found = global_tensors.readable(tensor)
            except global_tensors.Unreadable as cause:
                raise LeftOut(str(cause)) from None
            if isinstance(found, global_tensors.GlobalTensor):
                access = global_tensors.xla_access()
                read = {name: data for data, name in access.read([tensor])[0]}, access.spec(tensor)
            else:
                read = {"": found}, ""
            self._read[id(tensor)] = tensor, (*read, tuple(tensor.shape))
        return self._read[id(tensor)][1]

    def _reduce_tensor(self, tensor: Any, number: Callable[[Any], int]) -> Any:
        torch = sys.modules["torch"]
        grad = tensor.grad if tensor.is_leaf else None
        hooks = (tensor.is_leaf and hook_reader.use(lambda read: read(tensor))) or {}
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        kind = tensor.requires_grad, tensors.is_parameter(tensor)
        made: tuple[Any, ...]
        if is_plain and tensors.has_numpy_form(tensor) and not (tensor.is_conj() or tensor.is_neg()):
            layout = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
            if tensor.numel() and not tensor.untyped_storage().nbytes():  # FSDP fills it for each pass.
                made = format.freed_tensor, (tensor.untyped_storage(), *layout, *kind)
            else:
                made = format.tensor, (number(self._storage_of(tensor)), *layout, *kind)
        elif tensors.is_dtensor(tensor):
            placing = tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride()
            made = format.dtensor, (global_tensors.local_of(tensor), *placing, *kind)
        elif is_plain and tensors.is_xla_tensor(tensor):
            made = format.xla_tensor, (*self._of_xla(tensor), *kind)
        elif tensors.is_xla_tensor(tensor) and hasattr(tensor, "global_tensor"):
            return type(tensor), (tensor.global_tensor, tensor.mesh_shape, tensor.partition_spec)
        else:  # PyTorch's own way drops the gradient.
            made = tensor.__reduce_ex__(5)
            return (*made, ({}, grad, *hooks.items()), None, None, format.finish_tensor) if len(made) == 2 else made
        return *made, (dict(vars(tensor)), grad, *hooks.items()), None, None, format.finish_tensor

    def reduce(self, value: Any, number: Callable[[Any], int]) -> Any:
        """`None` for a value that is not PyTorch's, or needs no help."""
        if tensors.is_tensor(value):
            return self._reduce_tensor(value, number)
        if instance_of(value, "torch", "UntypedStorage") and value.device.type == "cpu" and not value.nbytes():
            return type(value), ()
        if instance_of(value, "torch.distributed", "ProcessGroup"):
            return format.process_group, (_name_of(value),)
        if instance_of(value, "torch.nn.parallel", "DistributedDataParallel"):
            return object.__new__, (type(value),), data_parallel_state(value), None, None, format.finish_data_parallel
        if instance_of(value, "torch.optim", "Optimizer"):
            return _reduce_optimiser(value)
        if instance_of(value, "torch.distributed.fsdp", "FSDPModule"):
            return _reduce_fully_sharded(value)
        if instance_of(value, "torch.distributed.fsdp", "FullyShardedDataParallel"):
            raise LeftOut(UNPICKLED)
        if _is_parametrized(value):
            return object.__new__, (type(value),), _state_of(value)
        return None


def _is_parametrized(value: Any) -> bool:
    return instance_of(value, "torch.nn", "Module") and sys.modules["torch"].nn.utils.parametrize.is_parametrized(value)


def _state_of(module: Any) -> Any:
    """One under `weight_norm` or the like refuses to give it, since only cloudpickle can hold its class."""
    return sys.modules["torch.nn"].Module.__getstate__(module) if _is_parametrized(module) else module.__getstate__()


def _reduce_fully_sharded(module: Any) -> Any:
    """Its class's own `__new__` makes a module of the class from before `fully_shard`."""
    attributes = _state_of(module)
    if (state := fully_sharded.use(lambda access: access.take_apart(module, attributes))) is None:
        raise LeftOut(UNPICKLED)
    return object.__new__, (type(module),), state, None, None, format.finish_fully_sharded


def _reduce_optimiser(optimiser: Any) -> Any:
    """PyTorch's own way drops hooks and a subclass's attributes. A scheduler's wrapper of `step` only counts calls."""
    if type(optimiser).__getstate__ is not sys.modules["torch.optim"].Optimizer.__getstate__:
        return None
    return *optimiser.__reduce_ex__(5)[:2], {name: each for name, each in vars(optimiser).items() if name != "step"}


def _name_of(group: Any) -> str:
    groups = import_module("..frameworks.torch_groups", __package__).groups
    try:
        is_known = groups.is_joined() and (find := group_finder()) is not None and find(group.group_name) is group
    except RuntimeError:
        is_known = False
    if not is_known:
        raise LeftOut("it holds a process group that has been destroyed, or can't be made again")
    return str(group.group_name)


def name_arrays(contents: TorchContents, path: str, value: Any, found: dict[int, str], depth: int = 0) -> None:
    """Adds to `found` where a reader of the save would look for each tensor: `model.head.weight`."""
    if tensors.is_tensor(value):
        if (array := contents.known_array(value)) is not None:
            found.setdefault(id(array), path)
    elif depth < DEEPEST_NAMED:
        parts = tensors.parts_of(value)
        if parts is None and isinstance(value, dict):
            parts = [(f"[{key!r}]", part) for key, part in value.items() if type(key) in (str, int)]
        for step, part in parts or ():
            name_arrays(contents, path + step, part, found, depth + 1)
