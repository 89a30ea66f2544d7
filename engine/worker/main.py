"""The worker's loop: one job at a time, on the main thread. Whatever a job does, it ends, and the worker lives."""

from __future__ import annotations

import faulthandler
import functools
import gc
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import forks, free_memory, fresh_imports, lasting, synced_before, tracebacks, user_site
from .channel import Buffer, Value, channel, encode
from .compat import probes, spawning
from .facts import facts
from .frameworks import jax_again, peers
from .frameworks.jax_options import options
from .frameworks.jax_watch import jax_watch
from .import_hooks import after_import
from .interrupts import interrupts
from .output import Job, origins, streams
from .steps import orders
from .steps.guard import Guard

if TYPE_CHECKING:
    from .shell import Shell

NOTHING: Value = (None, ())

# For each kind of job but code, the module whose `run(shell, request, buffers)` does it.
RUNNERS = {
    "script": ".shell.script",
    "query": ".shell.editor",
    "comm": ".shell.widgets",
    "command": ".commands.program",
    "call": ".transfer.calls",
    "ipyparallel": ".ipyparallel.requests",
    "ipyparallel_startup": ".ipyparallel.startup",
}

STARTED = encode({"started": {}})
DONE = encode({"event": {"done": {"ok": None}}})


def _run(shell: Shell, job: Job, kind: str, request: Any, buffers: list[Buffer], begin: Callable[[], None]) -> Value:
    if kind == "unreadable":
        raise ValueError(f"this host's Python can't read the request's {request}")
    if kind == "comm" and "comm" not in sys.modules:  # This host has no widgets.
        return NOTHING
    in_notebook = kind == "comm" or (kind == "cell" and request["in_notebook"])
    plotted, is_init = (request.get("plot"), request.get("init")) if kind == "cell" else (None, False)
    if kind == "cell":
        ((kind, request),) = request["task"].items()
    if kind not in ("call", "query"):
        shell.look.set(in_notebook)
    if kind == "command":  # It may be `pip`.
        facts.may_have_changed = True
    # No interrupt falls into loading the module.
    module = None if kind == "code" else import_module(RUNNERS[kind], __package__)
    plot = import_module(".looks.plot", __package__) if plotted else None
    fresh_imports.begin_job()
    user_site.look_again()
    begin()
    if lasting.warnings and kind not in ("call", "query"):
        print(*(f"Warning: {warning}" for warning in lasting.warnings), sep="\n", file=sys.stderr)
        if not is_init:
            lasting.warnings.clear()
    if module is not None:
        value: Value | None = module.run(shell, request, buffers)
        return value or NOTHING
    # Hosts that ran different cells before must still give equal tracebacks.
    shell.execution_count, shell.swallowed = job.number, None
    if plot is None:
        shell.run_or_raise(request)
    else:
        with plot.recording(shell, job.number, plotted):
            shell.run_or_raise(request)
    if shell.swallowed is not None:
        from .shell import Failed

        raise Failed(shell.swallowed)
    return NOTHING


def _survive(doing: str, step: Callable[..., object], *arguments: object) -> None:
    """Takes one of the worker's own steps. The user's code can make any of them fail, as by using up all files."""
    try:
        step(*arguments)
    except BaseException as error:
        if channel.forked:
            forks.exit_child(error)
        streams.show_error(f"{doing} failed", error)


def _failed_ending(shell: Shell, error: BaseException) -> bytes:
    count = interrupts.count
    try:
        failure = shell.take_failure(error)
    except BaseException as cause:
        failure = tracebacks.describe_from_outside(error, f"<showing it raised {type(cause).__name__}>")
    was_cut_short = interrupts.count != count and not tracebacks.is_our_message(error)
    is_interrupted = isinstance(error, KeyboardInterrupt) or was_cut_short
    return encode({"event": {"done": {"interrupted" if is_interrupted else "error": failure}}})


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    except AttributeError:  # macOS has it only from Python 3.13, so there may be some.
        pass
    return True


def _settle_output(shell: Shell) -> None:
    streams.reopen()
    shell.print_shown()
    if streams.are_replaced():
        interrupts.let_through(streams.flush)


def _settle_pipes(job: int) -> None:
    channel.reopen_pipes(job)
    if _has_children():
        channel.renew_pipes(job)


def _tell_news() -> None:
    if jax_watch.imported or jax_watch.others:
        jax_watch.look(memory=False)
        options.note_mesh()
    if facts.may_have_changed:
        facts.refresh()


def _runs_in_loop(kind: str, request: Any) -> bool:
    """As in ipykernel. A script starts as in Python, with no loop."""
    return (
        kind == "comm"
        or (kind == "cell" and "code" in request["task"])
        or (kind == "ipyparallel" and request[0] == "execute")
    )


def _attempt(shell: Shell, work: Callable[[], Value], in_loop: bool) -> tuple[bytes | BaseException, Sequence[Buffer]]:
    """Returns a job's ending if it went well, else its error. Interrupts are held back afterwards."""
    outcome: bytes | BaseException
    leave_loop = shell.event_loop.begin_cell() if in_loop else None
    try:
        try:
            value, buffers = work()
        finally:
            interrupts.armed = False
        outcome = DONE if value is None else encode({"event": {"done": {"ok": value}}})
    except BaseException as raised:
        interrupts.armed = False
        from .shell import Failed

        outcome, buffers = raised.error if isinstance(raised, Failed) else raised, ()
    if leave_loop is not None:
        leave_loop()
    if channel.forked:  # A child that the cell forked has run to the cell's end.
        forks.exit_child(None if isinstance(outcome, bytes) else outcome)
    return outcome, buffers


def _serve_inside(shell: Shell, request: dict[str, Any], finish: Callable[[], None]) -> None:
    """Runs a cell at a boundary of the running one, which then goes on as if nothing had happened."""
    interrupts.armed = False
    job, outer = Job(request["cell"], request), origins.job()
    count, swallowed, file = shell.execution_count, shell.swallowed, shell.user_ns.get("__file__")
    in_notebook, outer_interrupts = shell.look.in_notebook, interrupts.count - interrupts.inner_count
    origins.begin(job)
    interrupts.in_inner = True
    given: list[Buffer] = []

    def begin() -> None:
        interrupts.resume()
        if request["has_buffers"]:
            given.extend(import_module(".waiting", __package__).buffers_of(job.number))

    outcome, buffers = _attempt(
        shell, lambda: _run(shell, job, "cell", request, given, begin), _runs_in_loop("cell", request)
    )
    interrupts.in_inner = False
    ending = outcome if isinstance(outcome, bytes) else _failed_ending(shell, outcome)
    _survive("flushing the cell's output", _settle_output, shell)
    _survive("giving the loop its variables", finish)
    channel.send(job.number, ending, buffers)

    origins.begin(outer)
    shell.look.set(in_notebook)
    shell.execution_count, shell.swallowed = count, swallowed
    if file is not None:
        shell.user_ns["__file__"] = file
    interrupts.drop_pending()
    interrupts.resume()
    if interrupts.count - interrupts.inner_count != outer_interrupts:
        raise KeyboardInterrupt


def _serve(shell: Shell, guard: Guard, number: int, kind: str, request: Any, buffers: list[Buffer]) -> None:
    job = Job(number, request if kind == "cell" else None)
    origins.begin(job)

    def begin() -> None:
        if kind == "cell":
            guard.begin_cell(number, request.get("guard"))
        interrupts.arm()
        channel.send(number, STARTED)

    outcome, buffers_out = _attempt(
        shell, lambda: _run(shell, job, kind, request, buffers, begin), _runs_in_loop(kind, request)
    )
    interrupts.end_job()
    _survive("counting the cell's launches", guard.end_cell)
    ending = outcome if isinstance(outcome, bytes) else _failed_ending(shell, outcome)
    _survive("flushing the cell's output", _settle_output, shell)
    _survive("telling later output of child processes from the next cell's", _settle_pipes, number)
    _survive("reading this host's state", _tell_news)
    channel.send(number, ending, buffers_out)


def _start(uuid: str, preload: bool) -> Shell:
    interrupts.install()
    probes.report = lambda sentence: None  # The engine gets these with `ready`.
    user_site.install()
    if (packages := lasting.of_rank("packages")) and os.path.exists(packages):
        import_module(".commands.installed", __package__).bring_back(packages)
        user_site.look_again()
    try:
        from .shell import Shell
    except ImportError as missing:
        sys.exit(f"{missing}: tpukernel needs IPython 8 or later. Install it: {sys.executable} -m pip install ipython")
    shell = Shell.start()
    shell.uuid = uuid  # type: ignore[attr-defined]
    sys.path.insert(0, "")
    streams.install()
    interrupts.show = functools.partial(streams.show_error, "a signal handler raised outside a cell's code")
    forks.install()
    spawning.install(lambda: origins.job().script or origins.current.script)
    peers.install()
    after_import("jax", jax_again.install)
    after_import("jax", jax_watch.start)
    after_import("jax", options.note_import)
    after_import("jax", lambda jax: import_module(".frameworks.compile_cache", __package__).install())
    after_import("torch_xla", lambda _: import_module(".frameworks.torch_xla_watch", __package__).install())
    if preload:
        _survive("importing ipyparallel", import_module(".ipyparallel.requests", __package__).preload)
    fresh_imports.install()
    synced_before.put_on_path()
    options.note_start()
    return shell


def main(stack_signal: int, uuid: str, preload: bool, cgroup: list[str] | None) -> None:
    free_memory.cgroup = cgroup or []
    shell = _start(uuid, preload)
    loop = shell.event_loop
    guard = Guard(shell.user_ns, functools.partial(_serve_inside, shell))
    after_import("jax", lambda jax: import_module(".frameworks.jax_steps", __package__).JaxSteps(jax).start(guard))
    after_import(peers.C10D, lambda _: import_module(".frameworks.torch_steps", __package__).TorchSteps(guard).start())

    # All that exists now lives as long as the worker, so the collector need never look at it.
    gc.freeze()
    gc.enable()

    # faulthandler needs no GIL, so it can say where a hung or crashing worker is.
    dumps, dumps_writer = os.pipe()
    faulthandler.enable(dumps_writer)
    faulthandler.register(stack_signal, dumps_writer)

    def obey(order: str, detail: dict[str, Any]) -> None:
        if order == "tasks":
            import_module(".shell.task_stacks", __package__).dump(dumps_writer)
        elif order == "keep":
            import_module(".saves.keep", __package__).start(shell, **detail)
        elif order == "aside":
            import_module(".saves.auto", __package__).start(**detail)
        elif order == "peek":
            import_module(".looks.peeks", __package__).start(**detail)
        else:
            guard.obey(order, detail)

    with orders.listen(functools.partial(_survive, "following the controller", obey)) as to_guard:
        ready = {"python": "{}.{}".format(*sys.version_info), **facts.start()}
        channel.send(0, {"ready": ready}, descriptors=[dumps, to_guard.fileno()])
    os.close(dumps)

    while True:
        _survive("running asyncio's tasks between cells", loop.run_until_next_job)
        number, message, buffers = channel.receive()
        ((kind, request),) = message.items()
        if kind == "exit":
            return
        if kind == "cell" and loop.is_next_job_interrupted:
            channel.send(number, {"event": {"done": {"interrupted": None}}})
        elif kind not in ("input", "buffers"):  # What waited for these was interrupted.
            _serve(shell, guard, number, kind, request, buffers)
        del buffers
