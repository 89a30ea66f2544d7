"""Loads the pickles of one host's archive. It has a method for each function of `format`."""

from __future__ import annotations

import functools
import importlib
import io
import marshal
import pickle
from collections.abc import Callable
from typing import Any

from ..compat import jax_values, torch_values
from ..compat.torch_fsdp import FullySharded, fully_sharded
from ..transfer import arrays, classes, global_tensors, pickling, tensors
from . import format
from .archive import Archives


class Loader:
    def __init__(self, namespace: dict[str, Any], archives: Archives, arrays: Any, advance: Callable[[int], None]):
        self._namespace, self._archives, self._arrays, self._advance = namespace, archives, arrays, advance
        self.arrivals = classes.Arrivals()
        self._originals: set[type] = set()
        self._lent: list[str] = []
        self._storages: dict[int, Any] = {}
        self._fully_sharded: list[Any] = []

    def lend(self, values: dict[str, Any]) -> None:
        """Unpickling runs classes' own code, which may need these globals before they are set for good."""
        self._lent += (new := [name for name in values if name not in self._namespace])
        self._namespace.update({name: values[name] for name in new})

    def take_back(self) -> None:
        while self._lent:
            self._namespace.pop(self._lent.pop(), None)

    def load(self, data: bytes) -> dict[str, Any]:
        loader = self

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                return getattr(loader, name) if module == format.MODULE else super().find_class(module, name)

        self._fully_sharded = []
        values = dict(Unpickler(io.BytesIO(data)).load())
        if self._fully_sharded:
            _fsdp().settle(self._fully_sharded)
        return values

    def namespace(self) -> dict[str, Any]:
        return self._namespace

    def code(self, python: str, data: bytes) -> Any:
        if python != pickling.PYTHON:
            raise ValueError(f"it holds code of Python {python}, and this is {pickling.PYTHON}")
        return marshal.loads(data)

    def imported(self, module: str, name: str) -> Any:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))

    def cached(self, function: Any, parameters: dict[str, Any]) -> Any:
        return pickling.cached(function, parameters)

    def begin_class(self, is_copy: bool, *arguments: Any) -> type:
        kind = self.arrivals.begin(*arguments)
        if not is_copy:
            self._originals.add(kind)
        return kind

    def finish_class(self, kind: type, content: Any) -> None:
        self.arrivals.finish(kind, content)
        if kind in self._originals:
            classes.take_for_original(kind)
        if (name := self.arrivals[-1].name) is not None and name.isidentifier():
            self.lend({name: kind})

    def mapped_file(self, file: str, dtype: Any, mode: str, offset: int, shape: tuple[int, ...], order: str) -> Any:
        return importlib.import_module("numpy").memmap(file, dtype, mode, offset, shape, order)

    def _read(self, shard: dict[str, Any], dtype: Any) -> Any:
        shape = [stop - start for start, stop in shard["box"]]
        return self._archives.read_array(shard["name"], shape, dtype, self._advance)

    def numpy_array(self, number: int, dtype: Any, is_fortran: bool) -> Any:
        array = self._read(self._arrays[str(number)]["shards"][0], dtype)
        return array.copy(order="F") if is_fortran else array

    def jax_array(self, number: int, dtype: Any, sharding: Any, is_weak: bool, is_committed: bool) -> Any:
        jax, described = importlib.import_module("jax"), self._arrays[str(number)]
        shape, devices = tuple(described["shape"]), {device.id: device for device in sharding.addressable_devices}
        shards, name, data = [], None, None
        own = described["shards"]
        if len(sharding.device_set) == len(devices) == 1:  # It may be another host's copy.
            own = [{**own[0], "device": next(iter(devices))}]
        for shard in sorted((shard for shard in own if shard["device"] in devices), key=lambda shard: shard["name"]):
            if shard["name"] != name:
                name, data = shard["name"], self._read(shard, dtype).reshape(sharding.shard_shape(shape))
            place = jax.sharding.SingleDeviceSharding(devices[shard["device"]], memory_kind=sharding.memory_kind)
            shards.append(jax.device_put(data, place).block_until_ready())
            if shards[-1].dtype != dtype:
                raise ValueError(f"it holds an array of {dtype}, which needs `jax_enable_x64`")
        array = jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=dtype)
        if is_committed and not is_weak:
            return array
        as_it_was = jax_values.array_maker.use(lambda make: make(array, shards, is_weak, is_committed))
        return array if as_it_was is None else as_it_was

    def keys(self, data: Any, implementation: Any) -> Any:
        return importlib.import_module("jax").random.wrap_key_data(data, impl=implementation)

    def device(self, platform: str, number: int) -> Any:
        return _devices(platform)[number]

    def on_own_device(self, platform: str, position: int, memory_kind: str | None) -> Any:
        jax = importlib.import_module("jax")
        return jax.sharding.SingleDeviceSharding(jax.local_devices(backend=platform)[position], memory_kind=memory_kind)

    def tensor(self, number: int, dtype: Any, offset: int, shape: Any, stride: Any, *kind: bool) -> Any:
        torch, described = importlib.import_module("torch"), self._arrays[str(number)]
        if number not in self._storages:
            memory = torch.empty(described["bytes"], dtype=torch.uint8, device="cpu")
            self._archives.read_into(described["shards"][0]["name"], arrays.bytes_of_tensor(memory), self._advance)
            self._storages[number] = memory.untyped_storage()
        empty = torch.empty(0, dtype=dtype, device="cpu")
        # Empty storages all have one number, and may grow.
        made = empty.set_(self._storages[number], offset, shape, stride) if all(shape) else empty.view(shape).clone()
        return tensors.finished(made, *kind)

    def freed_tensor(self, storage: Any, dtype: Any, offset: int, shape: Any, stride: Any, *kind: bool) -> Any:
        made = importlib.import_module("torch").empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, stride)
        storage.resize_(0)
        return tensors.finished(made, *kind)

    def xla_tensor(self, shards: dict[str, Any], spec: str, shape: Any, *kind: bool) -> Any:
        device = importlib.import_module("torch_xla").device()
        if not spec:
            return tensors.finished(shards[""].to(device), *kind)
        if list(shards) != global_tensors.xla_access().local_devices():
            raise ValueError("it holds a tensor's shards for other XLA devices than this host's")
        tiles = global_tensors.tiles_of(spec)
        mesh = importlib.import_module("torch_xla.distributed.spmd").Mesh(tiles.reshape(-1), tiles.shape)
        sharding = mesh.get_op_sharding(tuple(range(len(shape))))
        return tensors.finished(global_tensors.xla_access().assemble(list(shards.values()), sharding, shape), *kind)

    def dtensor(self, local: Any, mesh: Any, placements: Any, shape: Any, stride: Any, *kind: bool) -> Any:
        make = importlib.import_module("torch.distributed.tensor").DTensor.from_local
        whole = make(local.detach(), mesh, placements, run_check=False, shape=shape, stride=stride)
        return tensors.finished(whole, *kind)

    def finish_tensor(self, tensor: Any, state: tuple[Any, ...]) -> None:
        attributes, grad, *hooks = state
        vars(tensor).update(attributes)
        if grad is not None:
            tensor.grad = grad
        for name, each in hooks:
            setattr(tensor, name, each)

    def finish_fully_sharded(self, module: Any, state: tuple[Any, ...]) -> None:
        attributes, *registered = state
        module.__setstate__(attributes)
        _fsdp().register(module, *registered)
        self._fully_sharded.append(module)

    def finish_data_parallel(self, model: Any, state: dict[str, Any]) -> None:
        model.__setstate__(state)
        torch_values.start_reducer_afresh(model)

    def process_group(self, name: str) -> Any:
        importlib.import_module("torch.distributed")
        if (find := torch_values.group_finder()) is None:
            raise ValueError("it holds a process group")
        return find(name)

    def jitted(self, function: Any, options: Any) -> Any:
        return jax_values.jitted(function, options)


def _fsdp() -> FullySharded:
    if (access := fully_sharded()) is None:
        raise ValueError("it holds a model under `fully_shard`, of another version of PyTorch")
    return access


@functools.cache
def _devices(platform: str) -> dict[int, Any]:
    return {device.id: device for device in importlib.import_module("jax").devices(platform)}
