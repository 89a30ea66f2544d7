"""`%pxpush --sharding` for tensors, which become `DTensor`s. It takes no collective."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

from ..channel import Buffer
from . import tensors
from .global_tensors import sharding_on
from .pickling import SMALL

FORM = "give a DeviceMesh and a placement for each of its dimensions, as in `(mesh, [Shard(0)])`"


def placing(expression: str, namespace: dict[str, Any]) -> tuple[Any, list[Any]]:
    """The mesh and the placements. It raises `ValueError` with the reason."""
    if "torch.distributed.device_mesh" not in sys.modules:
        raise ValueError("PyTorch has not been imported on this host")
    kinds = import_module("torch.distributed.tensor")

    try:
        value = eval(expression.strip(), {"Shard": kinds.Shard, "Replicate": kinds.Replicate, **namespace})
    except Exception as cause:
        raise ValueError(f"`{expression}` raised {type(cause).__name__}: {cause}") from None
    match value:
        case [kinds.DeviceMesh() as mesh, [*placements]] if len(placements) == mesh.ndim:
            if all(type(each) in (kinds.Shard, kinds.Replicate) for each in placements):
                return mesh, placements
    raise ValueError(f"`{expression}` is no sharding for a tensor")


class ArrivingTensor:
    def __init__(
        self, mesh: Any, placements: list[Any], places: list[Any], shape: list[int], tensor: dict[str, Any]
    ) -> None:
        self.shape, self._mesh, self._facts = tuple(shape), mesh, tensor
        name = "".join(places[0])
        kinds, torch = sys.modules["torch.distributed.tensor"], sys.modules["torch"]
        if any(type(each) is kinds.Shard and not -len(shape) <= each.dim < len(shape) for each in placements):
            raise ValueError(f"`{name}` has the shape {self.shape}, which has too few dimensions for {placements}")
        self._placements = [
            kinds.Shard(each.dim % len(shape)) if type(each) is kinds.Shard else each for each in placements
        ]
        self.sharding = sharding_on(mesh, self._placements, self.shape)
        self.boxes = [box for device, box in self.sharding.boxes if device in self.sharding.addressable_devices]
        self._local = torch.empty(0, dtype=getattr(torch, tensor["dtype"]), device="cpu")
        self.dtype = tensors.as_numpy(self._local).dtype

    def take(self, shard: int, buffer: Buffer) -> None:
        """As in any push, a large one stays where it arrived, and a small one does not keep the message alive."""
        data = sys.modules["numpy"].frombuffer(buffer, "uint8").view(self.dtype)
        data = data.reshape([stop - start for start, stop in self.boxes[shard]])
        self._local = tensors.from_numpy(data.copy() if data.nbytes < SMALL else data)

    def assemble(self) -> Any:
        torch = sys.modules["torch"]
        stride = torch.empty(self.shape, device="meta").stride()
        whole = sys.modules["torch.distributed.tensor"].DTensor.from_local(
            self._local, self._mesh, self._placements, run_check=False, shape=torch.Size(self.shape), stride=stride
        )
        return tensors.finished(whole, self._facts["requires_grad"], self._facts["is_parameter"])
