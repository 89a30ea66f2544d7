"""Sees every collective of `torch.distributed`, also those that C++ starts, as `DistributedDataParallel` does.

They all pass through the dispatcher as operators of `c10d`. Kernels for `BackendSelect` run just before the backend's.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from .probes import probe, require

LOSS = "tpukernel can't watch collectives: it can't tell when hosts are out of step, stop them together, or run `--now`"

# Each operator's name for users, and the argument that has the same type and size on every rank.
OPERATORS = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce_coalesced", "tensors"),
    "broadcast_": ("broadcast", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "allgather_": ("all_gather", "output_tensors"),
    "_allgather_base_": ("all_gather_into_tensor", "input_tensor"),
    "allgather_coalesced_": ("all_gather_coalesced", "output_lists"),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor", "inputs"),
    "gather_": ("gather", "input_tensors"),
    "scatter_": ("scatter", "output_tensors"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor", "inputs"),
    "alltoall_": ("all_to_all", None),
    "alltoall_base_": ("all_to_all_single", None),
    "barrier": ("barrier", None),
}
# The C++ that these call waits for each of its collectives before it returns.
WAITING_CALLERS = ("torch.nn.parallel.distributed", "torch.distributed.utils")
BACKWARD_CALLERS = ("torch.autograd.graph", "torch.autograd")


class Collective(NamedTuple):
    name: str
    # All that must be equal between ranks.
    signature: str
    group: Any
    # Who waits for it: the "caller" at once, the "backward" pass at its end, or "anyone" at any time.
    waiter: str


class Hooks(NamedTuple):
    library: Any  # The kernels last as long as this.
    # Gloo's `Work` in an operator's result.
    work_of: Callable[[Any], Any]
    # Calls back at the end of the running backward pass, before those that ask later.
    after_backward: Callable[[Callable[[], None]], None]
    default_store: Callable[[], Any]


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)
    elif value is not None:
        yield value


def _describe(operator: str, arguments: dict[str, Any], caller: FrameType | None) -> Collective | None:
    name, compared = OPERATORS[operator]
    first = next(_tensors(list(arguments.values())[:2]))
    if getattr(first, "is_meta", False):  # It is being traced.
        return None
    sizes = [(each.dtype, each.numel()) for each in _tensors(arguments.get(compared or ""))]
    reduction = arguments["reduce_op"].op() if "reduce_op" in arguments else None
    module = caller and caller.f_globals.get("__name__")
    if module in BACKWARD_CALLERS:
        waiter = "backward"
    else:
        waiter = "caller" if module in WAITING_CALLERS or not arguments.get("async_op", True) else "anyone"
    group = sys.modules["torch.distributed"].ProcessGroup.unbox(arguments["process_group"])
    return Collective(name, f"{operator} {sizes} {reduction} {arguments.get('root_rank')}", group, waiter)


def _hide_from_dynamo(function: Any) -> None:
    """Inside a compiled function it would trace each Python frame that C++ starts. The public way imports all of it."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


# What `collective_hooks` installs. It is given each collective and what starts it, and returns what that does.
listeners: list[Callable[[Collective, Callable[[], Any]], Any]] = []


@probe("torch", LOSS)
def collective_hooks() -> Hooks:
    torch, dist = sys.modules["torch"], sys.modules["torch.distributed"]
    require(dist.ProcessGroup, "unbox")
    library, own_key, (launch,) = torch.library.Library("c10d", "IMPL"), torch._C.DispatchKey.BackendSelect, listeners

    def kernel_of(name: str) -> Callable[..., Any]:
        operator = getattr(torch.ops.c10d, name).default
        names = [argument.name for argument in operator._schema.arguments]

        def kernel(keys: Any, *args: Any) -> Any:
            def start() -> Any:
                return operator.redispatch(keys.remove(own_key), *args)

            caller = sys._getframe().f_back
            collective = collective_hooks.use(lambda _: _describe(name, dict(zip(names, args, strict=False)), caller))
            return start() if collective is None else launch(collective, start)

        _hide_from_dynamo(kernel)
        return kernel

    def work_of(result: Any) -> Any:
        return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)

    require(dist.Work, "unbox")
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def after_backward(callback: Callable[[], None]) -> None:
        def call_back() -> None:
            callback()

        _hide_from_dynamo(call_back)
        queue(call_back)

    for name, kernel in {name: kernel_of(name) for name in OPERATORS}.items():
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return Hooks(library, work_of, after_backward, dist.distributed_c10d._get_default_store)
