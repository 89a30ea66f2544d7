"""What keeps a model under `fully_shard` from being pickled: its state is registered outside it, under random keys.

All the rest, from the hooks to the options that were set later, is plain objects that the pickle holds.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from importlib import import_module
from typing import Any

from .probes import probe, require

# The module and the name of each function like `fully_shard` that was applied, and what it keeps.
Applied = list[tuple[str, str, Any]]


class FullySharded:
    def __init__(self) -> None:
        self._contract = import_module("torch.distributed._composable.contract")
        self._states = import_module("torch.distributed._composable_state")
        self._idle = import_module("torch.distributed.fsdp._fully_shard._fsdp_common").TrainingState.IDLE
        require(self._contract, "STATE_KEY", "REGISTRY_KEY", "RegistryItem")
        require(self._states, "_insert_module_state", "_get_module_state")
        require(sys.modules["torch.distributed.fsdp"].fully_shard, "__wrapped__")

    def take_apart(self, module: Any, attributes: dict[str, Any]) -> tuple[dict[str, Any], Applied, Any]:
        """What `register` takes. It fails on a state that `settle` would not understand."""
        keys, state = (self._contract.STATE_KEY, self._contract.REGISTRY_KEY), self._states._get_module_state(module)
        for owner, values in self._between_steps(state):
            require(owner, *values)
        applied = [(function.__module__, function.__name__, each) for function, each in vars(module)[keys[0]].items()]
        return {name: each for name, each in attributes.items() if name not in keys}, applied, state

    def register(self, module: Any, applied: Applied, state: Any) -> None:
        """The states may still be empty, since they refer back to the module."""
        vars(module)[self._contract.STATE_KEY] = OrderedDict(
            (getattr(import_module(home), name).__wrapped__, each) for home, name, each in applied
        )
        vars(module)[self._contract.REGISTRY_KEY] = OrderedDict(
            (name, self._contract.RegistryItem()) for _, name, _ in applied
        )
        self._states._insert_module_state(module, state)

    def _between_steps(self, state: Any) -> list[tuple[Any, dict[str, Any]]]:
        """Objects, and the attributes that they have while no pass runs."""
        context, group = state._state_ctx, state._fsdp_param_group
        found: list[tuple[Any, dict[str, Any]]] = [
            (state, {"_training_state": self._idle}),
            (context, {"iter_forward_root": None, "post_backward_final_callback_queued": False}),
        ]
        if state._is_root is not None:  # It has run.
            found += [(state._comm_ctx, {"all_gather_state": None, "post_forward_order": []})]
        if group is not None:
            found += [(group, {"_training_state": self._idle, "_all_gather_result": None, "_post_forward_indices": []})]
        if group is not None and context.post_backward_final_callback_queued:
            # `zero_grad` does not reach what a backward pass that was cut short has left.
            found += [(group, {"_partial_reduce_output": None})]
            for each in group.fsdp_params:
                found += [(each, {"unsharded_accumulated_grad": None})]
                found += [(each._unsharded_param, {"grad": None})] if hasattr(each, "_unsharded_param") else []
        return found

    def settle(self, modules: list[Any]) -> None:
        """Hosts may have stopped at different places in a pass. All begin the next one afresh, and sharded."""
        states = [self._states._get_module_state(module) for module in modules]
        for owner, values in [each for state in states for each in self._between_steps(state)]:
            for name, value in values.items():
                setattr(owner, name, value)
        for module, state in zip(modules, states, strict=True):
            state._modules_to_run_forward.clear()
            module.reshard()


@probe("torch", "a save leaves out models under `fully_shard`")
def fully_sharded() -> FullySharded:
    import_module("torch.distributed.fsdp")
    return FullySharded()
